"""Trouble that a deployment waits out for days. An eval stops, and says what it is."""

import asyncio
import time
from collections.abc import Callable

import aiohttp

from ringi.errors import RingiError
from ringi.runtime.backend import Backend
from ringi.runtime.clock import clock

FIRST_STRIKES = 2
"""Back-offs before giving up on a model that no case has got through yet."""
BUSY_SECONDS = 300
UNREADY_SECONDS = 45


async def watch_model(backend: Backend, has_worked: Callable[[], bool]) -> None:
    while True:
        await asyncio.sleep(0.2)
        if pause := (await backend.controls.pauses()).get("provider"):
            never_up = pause.strikes >= FIRST_STRIKES and not has_worked()
            too_long = max(clock(), pause.until) - pause.since > BUSY_SECONDS
            if pause.trouble == "blocked" or never_up or too_long:
                raise RingiError(f"The model cannot be used. {pause.reason}")


async def watch_servers(port: int) -> None:
    """Kafka, Redis and MCP servers, as the services' own readiness check sees them."""
    ready_at = time.monotonic()
    while True:
        await asyncio.sleep(1)
        try:
            async with aiohttp.request("GET", f"http://127.0.0.1:{port}/readyz") as response:
                problem = None if response.ok else await response.text()
        except aiohttp.ClientError:
            problem = "They have stopped."
        if not problem:
            ready_at = time.monotonic()
        elif time.monotonic() - ready_at > UNREADY_SECONDS:
            raise RingiError(f"The services are not ready. {problem.strip()}")
