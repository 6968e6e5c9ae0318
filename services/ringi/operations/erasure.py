"""Removing a correspondent's runs, and finding out what that leaves behind.

A run that cannot go at once is ended, and its retention is set to nothing. The sweeper then removes
it as soon as it can, whether or not this process is still there.
"""

import asyncio
import itertools
import time
from dataclasses import dataclass, field

from aiokafka.admin import AIOKafkaAdminClient

from ringi.core.events import Erased
from ringi.core.filing import audit_records, by_address, day_of
from ringi.core.run import Run
from ringi.core.steps import Result
from ringi.errors import RingiError
from ringi.mail.headers import mailboxes
from ringi.operations.operator import Operator
from ringi.operations.topics import TopicFacts, describe_topics
from ringi.runtime.backend import Backend
from ringi.runtime.indexes import walk
from ringi.runtime.kafka.clients import connected
from ringi.runtime.kafka.topics import WAKE_UPS
from ringi.runtime.store import Store
from ringi.runtime.subjects import forget_subjects

AT_ONCE = 250
"""Runs. Each may hold megabytes of text."""


@dataclass
class Erasure:
    erased: int = 0
    stopped: int = 0
    """Runs that had not ended. Each gets its outcome first."""
    left: dict[str, str] = field(default_factory=dict)
    """Runs that are still stored, each with the reason."""
    unresolved: list[tuple[str, Result]] = field(default_factory=list)
    """Writes of unknown outcome, which nobody can resolve any more."""
    audit_seconds: float = 0
    """How much longer the last audit record of these runs is kept."""
    topics: dict[str, TopicFacts] = field(default_factory=dict)


def address_in(text: str) -> str:
    """Read as a From header is, so that it names the same runs."""
    found = mailboxes(text) if "@" in text else []
    if len(found) != 1:
        raise RingiError(f"{text!r} is not one email address. Write it as name@example.com.")
    return found[0][1]


async def runs_of(store: Store, address: str) -> list[str]:
    return [run_id async for page in walk(store, by_address(address)) for run_id in page]


async def erase(backend: Backend, operator: Operator, address: str, wait: float) -> Erasure:
    if address.casefold() in f"{operator.by} {operator.note}".casefold():
        raise RingiError("--by and --note are kept in the audit trail, so leave the address out.")
    async with connected(backend.settings, AIOKafkaAdminClient) as admin:
        topics = await describe_topics(backend.settings, admin)
    eraser = _Eraser(backend, operator.by)
    eraser.report.topics = {name: t for name, t in topics.items() if name not in WAKE_UPS}

    run_ids = await runs_of(backend.store, address)
    await operator.record(backend.store, "erase", f"One address, with {len(run_ids)} runs.")
    give_up = time.monotonic() + wait
    for attempt in itertools.count():
        for start in range(0, len(run_ids), AT_ONCE):
            await asyncio.gather(*map(eraser.try_once, run_ids[start : start + AT_ONCE]))
        run_ids = list(eraser.report.left)
        # A run that this has only just ended is owed a second try, however short the wait.
        if not run_ids or (attempt and time.monotonic() > give_up):
            break
        await backend.outbox.flush()
        await asyncio.sleep(0.1)
    return await eraser.finish()


class _Eraser:
    def __init__(self, backend: Backend, by: str) -> None:
        self.report = Erasure()
        self._backend = backend
        self._store = backend.store
        self._by = by
        self._lingering: dict[str, Run] = {}
        self._audit_lists: set[str] = set()

    async def try_once(self, run_id: str) -> None:
        stored = await self._store.load(run_id)
        if not stored or await self._store.forget(stored):
            self.report.left.pop(run_id, None)
            last_seen = self._lingering.pop(run_id, None)
            if run := stored.run if stored else last_seen:
                self.report.erased += 1
                await self._account_for(run)
            return
        run = stored.run
        if run.limits.retention:
            self.report.stopped += not run.ending
            run = await self._backend.runs.tell(run_id, Erased(self._by)) or run
        self._lingering[run_id] = run
        self.report.left[run_id] = (
            "Kafka has not taken all of its events" if run.ending else "a write is in flight"
        )
        # There may be no service to do it, and an outcome must not be lost with its run.
        await asyncio.gather(*map(self._backend.outbox.resend, await self._store.unpublished(run)))

    async def finish(self) -> Erasure:
        for run in self._lingering.values():
            await self._account_for(run)
        lives = [self._store.redis.call("TTL", key) for key in self._audit_lists]
        self.report.audit_seconds = max([0, *await asyncio.gather(*lives)])
        return self.report

    async def _account_for(self, run: Run) -> None:
        await forget_subjects(self._store, run)
        self.report.unresolved += [(run.id, e) for e in run.effects if e.status == "unknown"]
        for record in audit_records(run, 0):
            self._audit_lists.add(self._store.key(run.id, f"audit:{day_of(record.step.at)}"))
