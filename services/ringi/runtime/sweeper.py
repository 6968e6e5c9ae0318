"""The one deadline mechanism. Every worker sweeps, and only ever applies pure transitions.

A deadline is an expired lease, an unanswered wake-up, unpublished events, a retry, an approval's
expiry, a run's time limit or the end of its retention. Nothing on a healthy run's path waits here.
"""

import asyncio
import time

from ringi.core import transitions
from ringi.core.events import Due
from ringi.runtime.backend import Backend
from ringi.runtime.outbox import unpack
from ringi.runtime.store import clock
from ringi.runtime.telemetry import metrics, unobserved
from ringi.runtime.telemetry.logs import log, where

INTERVAL = 0.5
QUIET_ROUNDS = 20
"""After this many with nothing due, it looks half as often. Looking is much of the idle cost."""
PER_SHARD = 50


async def sweep(backend: Backend) -> None:
    quiet = 0
    while True:
        due = await backend.store.take_due(PER_SHARD)
        quiet = 0 if due else quiet + 1
        await asyncio.gather(*(_attend(backend, member) for member in due))
        if len(due) < PER_SHARD:
            await asyncio.sleep(INTERVAL if quiet < QUIET_ROUNDS else 2 * INTERVAL)


async def _attend(backend: Backend, member: str) -> None:
    try:
        if unobserved.MARK in member:
            return await _observe(backend, member)
        await (_republish if "/" in member else _advance)(backend, member)
    except Exception as error:
        log.error("a deadline could not be met", run_id=member.partition("/")[0], **where(error))


async def _observe(backend: Backend, note: str) -> None:
    if transition := await unobserved.collect(backend.store, note):
        for observe in backend.runs.observers:
            # A command leaves its counts separately, since they must outlive an erased run.
            if observe is not metrics.observe:
                observe(*transition, ())


async def _republish(backend: Backend, batch: str) -> None:
    if backend.producer.problem:
        return
    if packed := await backend.store.unsent(batch):
        backend.outbox.publish(batch, unpack(packed))
    else:
        await backend.store.strike_off([batch])


async def _advance(backend: Backend, run_id: str) -> None:
    stored, now = await backend.store.load(run_id), clock()
    if not stored:
        return await backend.store.strike_off([run_id])
    if stored.until > now:
        return None
    # While Redis was away nobody could renew. Workers get one lease's time to show they are alive.
    if stored.lease and time.monotonic() < backend.redis.up_since + backend.settings.lease_seconds:
        return None
    if stored.run.ending and transitions.deadline(stored.run, now) <= now:
        await backend.store.forget(stored)
    else:
        await backend.runs.attempt(stored, [Due(worker_lost=bool(stored.lease))])
    return None
