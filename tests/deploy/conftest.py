import asyncio
import itertools
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager

import pytest

from tests.faults.desk import Desk, open_desk


@pytest.fixture
async def desk(stack_env, tmp_path) -> AsyncIterator[Desk]:
    env = stack_env | {"RINGI_PARTITIONS": "4", "RINGI_DRAIN_SECONDS": "20"}
    async with open_desk(env, tmp_path) as opened:
        yield opened


@pytest.fixture
def load(desk: Desk) -> Callable[[], AbstractAsyncContextManager[None]]:
    """`async with load():` keeps up to 20 orders a second coming, as fast as they are answered."""

    async def send(stop: asyncio.Event) -> None:
        for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            if len(desk.refs) - len(desk.world.seen["outcomes"]) < 200:
                await desk.ask(f"r{number}")
            await asyncio.sleep(0.05)

    @asynccontextmanager
    async def running() -> AsyncIterator[None]:
        sending = asyncio.create_task(send(stop := asyncio.Event()))
        try:
            yield
        finally:
            stop.set()
            await sending

    return running
