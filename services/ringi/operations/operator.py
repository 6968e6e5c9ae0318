"""A person at the controls. Whatever they do is recorded under their name."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

import msgspec

from ringi.core.filing import AuditRecord, day_of
from ringi.core.identity import SHARDS
from ringi.core.messages import MAX_COMMENT, MAX_PERSON
from ringi.core.steps import Action
from ringi.errors import RingiError
from ringi.runtime.backend import Backend, open_backend
from ringi.runtime.clock import clock
from ringi.runtime.replicas import with_fleet_periods
from ringi.runtime.settings import Settings
from ringi.runtime.store import Store, open_store


class Operator(NamedTuple):
    by: str
    note: str | None = None

    def check(self) -> None:
        if not 0 < len(self.by.strip()) <= MAX_PERSON:
            raise RingiError(f"--by must name a person, in at most {MAX_PERSON} characters.")
        if len(self.note or "") > MAX_COMMENT:
            raise RingiError(f"--note must be at most {MAX_COMMENT} characters.")
        try:
            f"{self.by}{self.note}".encode()
        except UnicodeError:
            raise RingiError(
                "--by and --note must be UTF-8. Check this terminal's locale."
            ) from None

    async def record(self, store: Store, action: str, what: str) -> None:
        """For an action that is no step of a run. Record it first: it may be cut off halfway."""
        step = Action(clock(), action, self.by, f"{what} {self.note or ''}".strip())
        record = msgspec.json.encode(AuditRecord(None, step))
        writes = store.daily(SHARDS[0], "audit", day_of(step.at), "RPUSH", record)
        sent = [store.redis.call(str(c), str(k), *words, durable=True) for c, k, *words in writes]
        for reply in sent:
            await reply


async def fleet_settings(settings: Settings) -> Settings:
    async with open_store(settings) as store:
        return await with_fleet_periods(settings, store)


@asynccontextmanager
async def operating(settings: Settings, operator: Operator) -> AsyncIterator[Backend]:
    operator.check()
    async with open_backend(await fleet_settings(settings)) as backend:
        yield backend
