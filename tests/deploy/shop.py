"""An agent for service processes. Its orders go in a ledger that takes every one, repeat or not."""

import asyncio
from pathlib import Path

from ringi import tool
from tests.faults.desk import Orders
from tests.world import agent_with

NAME = f"{__name__}:agent"


@tool(effect="read", timeout=30)
async def lookup(ref: str) -> int:
    if ref.startswith("unlisted"):
        raise ConnectionError("The stock system is down.")
    return 0


@tool(effect="write", timeout=120)
async def order(ref: str) -> str:
    placed = await Orders(Path()).place(ref)
    if ref.startswith("dropped"):
        raise ConnectionError("The line dropped after the order was sent.")
    # Long enough that a replica which is told to stop is always in the middle of some.
    await asyncio.sleep(1)
    return placed


agent = agent_with(lookup, order, max_steps=4, max_repeats=10)
