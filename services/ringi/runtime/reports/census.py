"""The state of the whole fleet as Redis has it. Its cost does not grow with the stored runs."""

import asyncio
from contextlib import suppress
from typing import get_args

from ringi.core.base import Value
from ringi.core.identity import SHARDS
from ringi.core.run import State
from ringi.core.steps import Action, ApprovalStep
from ringi.errors import RingiError
from ringi.runtime.clock import clock
from ringi.runtime.controls import Controls, Pause
from ringi.runtime.indexes import count, members
from ringi.runtime.replicas import Replica, live_replicas
from ringi.runtime.store import Store

OLDEST_CANDIDATES = 50


class Census(Value, frozen=True):
    """Ages are in seconds, and 0 if there is nothing to be old."""

    replicas: list[Replica]
    runs: dict[State, int]
    oldest_active_run_age: float
    pending_approvals: int
    oldest_approval_age: float
    unresolved_writes: int
    unpublished_batches: int
    pauses: dict[str, Pause]


async def take_census(store: Store) -> Census:
    indexes = ["approvals", "unknown", *(f"state:{state}" for state in get_args(State))]
    approvals, unknown, *runs = await asyncio.gather(*(count(store, name) for name in indexes))
    outboxes = [store.redis.call("HLEN", store.key(shard, "outbox")) for shard in SHARDS]
    unpublished = sum(await asyncio.gather(*outboxes))
    oldest = await members(store, ["approvals"], 1)
    return Census(
        replicas=await live_replicas(store),
        runs=dict(zip(get_args(State), runs, strict=True)),
        oldest_active_run_age=await _oldest_active(store),
        pending_approvals=approvals,
        oldest_approval_age=age(oldest[0][0]) if oldest else 0,
        unresolved_writes=unknown,
        unpublished_batches=unpublished,
        pauses=await Controls(store).pauses(),
    )


def age(since: float) -> float:
    return max(0, round(clock() - since, 3))


async def _oldest_active(store: Store) -> float:
    """Counted from when a person last set a run going: a day with an approver is not a stall."""
    oldest = clock()
    for since, run_id in await members(store, ["state:active"], OLDEST_CANDIDATES):
        if since >= oldest:
            break
        # One damaged run must not take every gauge with it.
        with suppress(RingiError):
            run = await store.require(run_id)
            resumed = [action.at for action in run.every(Action) if action.action == "retry"]
            decided = [step.at for step in run.every(ApprovalStep) if step.status != "pending"]
            since = max([since, *resumed, *decided])
        oldest = min(oldest, since)
    return age(oldest)
