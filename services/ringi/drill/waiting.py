"""Waiting for something that may never happen."""

import asyncio
import time
from collections.abc import Callable


async def until(happened: Callable[[], object], patience: float) -> bool:
    """Whether it happened within `patience` seconds. The drill goes on either way."""
    give_up = time.monotonic() + patience
    while not happened():
        if time.monotonic() > give_up:
            return False
        await asyncio.sleep(0.05)
    return True
