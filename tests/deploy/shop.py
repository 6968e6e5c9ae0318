"""An agent for service processes. Its orders go in a ledger that takes every one, repeat or not."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from ringi import tool
from tests.faults.desk import Orders
from tests.world import Replica, agent_with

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
    await asyncio.sleep(0.2)
    if (hold := Path(f"hold-{os.getpid()}")).exists():
        hold.with_suffix(".reached").touch()
    while hold.exists():
        await asyncio.sleep(0.1)
    return placed


@asynccontextmanager
async def mid_order(folder: Path, executor: Replica) -> AsyncIterator[None]:
    """Wait until this executor has placed an order, and keep the answer from it meanwhile."""
    (hold := folder / f"hold-{executor.child.pid}").touch()
    await asyncio.to_thread(executor.child.wait_until, hold.with_suffix(".reached").exists)
    yield
    hold.unlink()


agent = agent_with(lookup, order, max_steps=4, max_repeats=10)
