"""From records on the emails topic to stored runs."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal
from functools import partial
from typing import NamedTuple

from aiokafka import ConsumerRecord
from msgspec.structs import replace

from ringi.agent import Agent
from ringi.core.conversation import Media
from ringi.core.email import Email
from ringi.core.events import Halted
from ringi.core.identity import correspondent_of, run_id_for
from ringi.core.run import FORMAT, Halt, Limits, Run
from ringi.core.steps import Received
from ringi.errors import RingiError
from ringi.mail import NotAnEmail, check_event_type, read_email
from ringi.planner.prompts import Prompts
from ringi.planner.threads import join_thread
from ringi.runtime.backend import Backend
from ringi.runtime.kafka.dead_letters import dead_letter, header, place_of, time_of
from ringi.runtime.kafka.subscription import BATCH
from ringi.runtime.reports.listing import count, members
from ringi.runtime.settings import DAY
from ringi.runtime.store import Stored, clock, new_token
from ringi.runtime.telemetry import metrics, tracing
from ringi.runtime.telemetry.logs import log, where
from ringi.runtime.worker import Worker

LARGE = 2**17
"""Bytes. A larger email is parsed in a thread, so that leases and heartbeats keep going."""
BYTES_PER_RUN = 2**17
"""Large emails in progress may add up to `max_active_runs` times this: 250 MiB by default."""
BYTES_PER_LOOK = 2**23
MAX_READERS = 3

_TRACEPARENT = re.compile(r"00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")


class Refusal(NamedTuple):
    reason: str
    cause: str


class Intake:
    def __init__(self, agent: Agent, backend: Backend, worker: Worker, prompts: Prompts) -> None:
        self._agent = agent
        self._backend = backend
        self._settings = backend.settings
        self._worker = worker
        self._prompts = prompts
        self._credit = self._byte_credit = 0
        self._limits = Limits(
            steps=agent.max_steps,
            cost_usd=Decimal(str(agent.max_cost_usd)),
            time=agent.max_time.total_seconds(),
            repeats=agent.max_repeats,
            pause=self._settings.pause_limit_days * DAY,
            retention=self._settings.retention_days * DAY,
        )

    async def room(self) -> int:
        """Wait until new runs may start. Those already started come first, across the fleet."""
        wait = 0.02
        while True:
            pauses = await self._backend.controls.pauses()
            provider = pauses.get("provider")
            if "intake" not in pauses and not (provider and provider.until > clock()):
                await self._renew_credit()
                if self._credit > 0 and self._byte_credit > 0:
                    room = min(self._credit, await self._worker.room())
                    if not provider or provider.trouble != "blocked":
                        return room
                    # Until a call succeeds, an email is taken only to find out whether one would.
                    await asyncio.sleep(0.5)
                    return 1
            await asyncio.sleep(wait)
            wait = min(wait * 2, 0.5)

    async def _renew_credit(self) -> None:
        """Look at the fleet only once what the last look allowed has been used."""
        store, most = self._backend.store, self._settings.max_active_runs
        if self._credit <= 0:
            self._credit = min(most - await count(store, "state:active"), BATCH)
        if self._byte_credit <= 0:
            held = sum(size for size, _ in await members(store, ["heavy"], most))
            self._byte_credit = min(most * BYTES_PER_RUN - int(held), BYTES_PER_LOOK)

    async def handle(self, records: Sequence[ConsumerRecord]) -> None:
        self._credit -= len(records)
        self._byte_credit -= sum(len(record.value or b"") for record in records)
        queues: dict[object, list[tuple[ConsumerRecord, Email]]] = defaultdict(list)
        refusals = []
        for record in records:
            read = await self._read(record)
            if isinstance(read, Email):
                queues[correspondent_of(read) or id(record)].append((record, read))
            else:
                refusals.append((record, read))
        await asyncio.gather(
            *map(self._admit_in_order, queues.values()),
            *(self._set_aside(record, refusal) for record, refusal in refusals),
        )

    async def _read(self, record: ConsumerRecord) -> Email | Refusal:
        days = self._settings.dedupe_days
        if time_of(record) < clock() - days * DAY:
            return Refusal("too_old", f"It is over {days:g} days old, so it may have run before.")
        try:
            if record.value is None:
                raise NotAnEmail("The record is a tombstone: it has no value.")
            check_event_type(header(record, "ce_type"))
            return await self._parse(record, record.value)
        except NotAnEmail as error:
            return Refusal("unreadable", str(error))
        except RingiError:
            raise
        except Exception as error:
            return _give_up(error)

    async def _parse(self, record: ConsumerRecord, value: bytes) -> Email:
        content_type = header(record, "content-type")
        read = partial(read_email, value, content_type, charsets=self._agent.charsets)
        if len(value) < LARGE and b'"attachments"' not in value and b"base64" not in value.lower():
            return read()
        # Files go through native decoders. One that kills its planner would kill each in turn, with
        # no run yet to count that on, so every reader leaves a mark until it is done.
        redis, place = self._backend.redis, place_of(record)
        marks = self._backend.store.key(place, f"reading:{place}")
        _, _, readers = await asyncio.gather(
            redis.call("SADD", marks, new_token()),
            redis.call("EXPIRE", marks, DAY),
            redis.call("SCARD", marks),
        )
        if readers > MAX_READERS:
            raise NotAnEmail(f"{MAX_READERS} planners in a row were lost while reading it.")
        try:
            return await asyncio.to_thread(read)
        finally:
            redis.call("DEL", marks)

    async def _admit_in_order(self, queue: list[tuple[ConsumerRecord, Email]]) -> None:
        # One correspondent's emails depend on each other, through their thread and rate limit.
        for record, email in sorted(queue, key=lambda item: item[0].timestamp):
            try:
                if not await self._admit(record, email):
                    metrics.DUPLICATES.inc()
            except RingiError:
                raise  # Redis is at fault, not the record, which will be read again.
            except Exception as error:
                await self._set_aside(record, _give_up(error))

    async def _set_aside(self, record: ConsumerRecord, refusal: Refusal) -> None:
        await dead_letter(self._backend, self._agent.name, record, *refusal)

    async def _admit(self, record: ConsumerRecord, email: Email) -> bool:
        place = header(record, "ce_id") or place_of(record)
        run_id = run_id_for(self._settings.topic_prefix, email, place)
        sent_at, thread = time_of(record), ""
        if email.references:
            # Checked first, because a repeated follow-up must not withdraw anything again.
            if await self._backend.store.seen_of([run_id]):
                return False
            thread = await join_thread(self._backend.runs, email, run_id, sent_at)
        halt = await self._reason_not_to_answer(email, sent_at)

        media = [Media(a.media_type, a.data, a.name) for a in email.attachments if a.data]
        if media:
            email = replace(
                email, attachments=tuple(replace(a, data=None) for a in email.attachments)
            )
        now, traceparent = clock(), _TRACEPARENT.fullmatch(header(record, "traceparent") or "")
        run = Run(
            format=FORMAT,
            id=run_id,
            agent=self._agent.name,
            prompt=self._prompts.current,
            limits=self._limits,
            ends_by=now + self._limits.time,
            steps=(Received(now, email, sent_at, thread),),
            traceparent=traceparent[0] if traceparent else None,
            trace=tracing.begin(self._agent.name, traceparent[0] if traceparent else None),
            shadow=self._settings.shadow_of is not None,
        )
        events = [Halted(halt)] if halt else []
        return await self._backend.runs.attempt(Stored(run), events, media=media) is not None

    async def _reason_not_to_answer(self, email: Email, sent_at: float) -> Halt | None:
        if email.kind != "human":
            return Halt(email.kind, "A machine sent it, and a reply could start a loop.", "ignored")
        if email.unreadable:
            return Halt("unreadable", email.unreadable)
        if who := correspondent_of(email):
            # By record time: a backlog that drains in a minute was not sent in a minute.
            key, limit = self._backend.store.key(who, f"from:{who}"), self._settings.emails_per_hour
            if await self._backend.redis.call("ZCOUNT", key, sent_at - 3600, sent_at) >= limit:
                return Halt("rate_limit", f"This sender wrote more than {limit} times in an hour.")
        return None


def _give_up(error: Exception) -> Refusal:
    """It would fail again on every try, and hold up every email behind it."""
    log.error("an email could not be taken in", **where(error))
    cause = f"Ringi failed on it with {type(error).__name__}. Please report this as a bug."
    return Refusal("unreadable", cause)
