import asyncio
import re
from collections import Counter

import pytest

from tests.deploy import shop
from tests.deploy.programs import SERVICES
from tests.faults.desk import Desk


@pytest.mark.long
@pytest.mark.timeout(600)
async def test_a_rolling_restart_under_load_loses_and_repeats_nothing(desk: Desk, load) -> None:
    world = desk.world
    fleet = [*SERVICES, *SERVICES]
    old = await asyncio.gather(*(world.spawn(service, shop.NAME) for service in fleet))

    async def roll(service: str) -> None:
        """As the manifests have it: one more is ready before one stops."""
        for replica in (r for name, r in zip(fleet, old, strict=True) if name == service):
            await world.spawn(service, shop.NAME)
            await desk.until_ordered(len(desk.orders.calls) + 30)
            await replica.stop()

    async with load():
        await desk.until_ordered(30)
        await asyncio.gather(*map(roll, SERVICES))
        await desk.until_ordered(len(desk.orders.calls) + 30)

    await desk.all_were_drafted()
    assert desk.orders.placed == Counter(desk.refs.values())
    assert len([e for e in world.seen["approvals"] if e.type == "requested"]) == len(desk.refs)
    assert [replica.child.returncode for replica in old] == [0] * len(old)
    held = [int(re.search(r'"runs": (\d+)', replica.child.output())[1]) for replica in old]
    assert any(runs for name, runs in zip(fleet, held, strict=True) if name == "executor")
    print(f"{len(desk.refs)} orders. Runs in hand at SIGTERM: {[*zip(fleet, held, strict=True)]}")
