import asyncio
import os
import signal
from collections import Counter
from contextlib import nullcontext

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
            child = replica.child
            writing = service == "executor"
            async with shop.mid_order(world.folder, replica) if writing else nullcontext():
                os.kill(child.pid, signal.SIGTERM)
                await asyncio.to_thread(child.wait_until, lambda c=child: "draining" in c.output())
            assert await asyncio.to_thread(child.wait) == 0

    async with load():
        await desk.until_ordered(30)
        await asyncio.gather(*map(roll, SERVICES))
        await desk.until_ordered(len(desk.orders.calls) + 30)

    await desk.all_were_drafted()
    assert desk.orders.placed == Counter(desk.refs.values())
    assert len([e for e in world.seen["approvals"] if e.type == "requested"]) == len(desk.refs)
    print(f"{len(desk.refs)} orders, each placed once.")
