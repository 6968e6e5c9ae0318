from collections.abc import AsyncIterator

import pytest

from tests.faults.desk import Desk, open_desk
from tests.world import World


@pytest.fixture
async def desk(stack_env, tmp_path) -> AsyncIterator[Desk]:
    async with open_desk(stack_env, tmp_path) as opened:
        yield opened


@pytest.fixture
def world(desk: Desk) -> World:
    return desk.world
