"""The one deadline mechanism. Every worker sweeps, and only ever applies pure transitions.

A deadline is an expired lease, an unanswered wake-up, unpublished events, a retry, an approval's
expiry, a run's time limit or the end of its retention. Nothing on a healthy run's path waits here.
"""

import asyncio
import re
import time

from ringi.core import transitions
from ringi.core.events import Due
from ringi.runtime.backend import Backend
from ringi.runtime.clock import clock
from ringi.runtime.telemetry.commits import NOTE_MARK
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
        if NOTE_MARK in member:
            await backend.runs.reporter.report_note(member)
        elif "/" not in member:
            await _advance(backend, member)
        elif not backend.producer.problem:
            await backend.outbox.resend(member)
    except Exception as error:
        log.error("a deadline could not be met", run_id=re.split("[/#]", member)[0], **where(error))


async def _advance(backend: Backend, run_id: str) -> None:
    stored, now = await backend.store.load(run_id), clock()
    if not stored:
        await backend.store.drop_deadline(run_id)
        return
    if stored.until > now:
        return
    # While Redis was away nobody could renew. Workers get one lease's time to show they are alive.
    if stored.lease and time.monotonic() < backend.redis.up_since + backend.settings.lease_seconds:
        return
    if stored.run.ending and transitions.deadline(stored.run, now) <= now:
        await backend.store.forget(stored)
    else:
        await backend.runs.attempt(stored, [Due(worker_lost=bool(stored.lease))])
