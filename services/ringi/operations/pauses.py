"""Holding intake, or every write, across the fleet. It needs only Redis."""

import asyncio
from typing import Literal, NamedTuple

from ringi.operations.operator import Operator, fleet_settings
from ringi.runtime.clock import clock
from ringi.runtime.controls import FRESH_SECONDS, Controls, Pause
from ringi.runtime.replicas import live_replicas
from ringi.runtime.settings import Settings
from ringi.runtime.store import open_store

Scope = Literal["intake", "writes"]


class Switched(NamedTuple):
    earlier: Pause | None
    """The pause that was in force before."""
    replicas: int


async def switch(settings: Settings, operator: Operator, scope: Scope, *, paused: bool) -> Switched:
    operator.check()
    async with open_store(await fleet_settings(settings)) as store:
        controls = Controls(store)
        earlier = (await controls.pauses()).get(scope)
        if paused and not earlier:
            await operator.record(store, "pause", f"Paused {scope}.")
            await controls.pause(scope, Pause(operator.note or "", clock(), operator.by))
            # So that by the time the operator is told, every worker has been.
            await asyncio.sleep(FRESH_SECONDS)
        elif earlier and not paused:
            await operator.record(store, "resume", f"Resumed {scope}.")
            await controls.resume(scope)
        return Switched(earlier, len(await live_replicas(store)))
