"""Reading the audit trail: decisions, writes and operators' actions, which outlive their runs.

Each day has one list in each shard, in the order of its commits. `core.filing` fills them.
"""

import asyncio
import heapq
from collections import deque
from collections.abc import AsyncIterator
from datetime import date, datetime, timedelta
from typing import NamedTuple, Self

import msgspec

from ringi.core.announce import when
from ringi.core.base import Json
from ringi.core.filing import AuditRecord
from ringi.core.identity import SHARDS
from ringi.core.steps import Action, ApprovalStep, Result
from ringi.runtime.clock import DAY, clock
from ringi.runtime.store import Store

LOOK_BACK_DAYS = 3660
"""Not the setting: an export must be whole even from a shell that lacks the services' value."""
MAX_HELD = 10_000
"""Rows kept back behind an approval whose write is still to come, for the sake of their order."""
MAX_SCAN = 2000

_decode = msgspec.json.Decoder(AuditRecord).decode


class Row(msgspec.Struct):
    """One line of the export. An approval's line also says what then ran."""

    time: datetime
    event: str
    by: str | None = None
    approved_by: tuple[str, ...] = ()
    tool: str | None = None
    arguments: Json | None = None
    asked: Json | None = None
    comment: str | None = None
    outcome: str | None = None
    ran_at: datetime | None = None
    ran_arguments: Json | None = None
    reason: str | None = None
    detail: str | None = None
    key: str | None = None
    run_id: str | None = None
    approval_id: str | None = None
    idempotency_key: str | None = None


class Place(NamedTuple):
    """How far back a reader has got: a day, and how much of each shard's list is still unread."""

    day: date
    unread: tuple[int, ...]

    def __str__(self) -> str:
        return "_".join(map(str, (self.day, *self.unread)))

    @classmethod
    def parse(cls, text: str) -> Self:
        day, *unread = text.split("_")
        if len(unread) != len(SHARDS) or not all(n.isdigit() and len(n) < 12 for n in unread):
            raise ValueError(f"{text!r} is not a place in the audit trail.")
        return cls(date.fromisoformat(day), tuple(map(int, unread)))


async def rows(
    store: Store, since: float | None = None, until: float | None = None
) -> AsyncIterator[Row]:
    """Everything from `since` up to but not including `until`, oldest first."""
    since = max(since or 0, clock() - LOOK_BACK_DAYS * DAY)
    until = float("inf") if until is None else until
    joiner = _Joiner()
    async for day in _days(store, when(min(since, clock())).date(), _tomorrow()):
        # Reading goes on past `until` only to learn what came of the approvals before it.
        if day > when(min(max(until, 0), clock() + DAY)).date() and not joiner.waiting:
            break
        async for _, record in _merged(store, day, await _lengths(store, day), 500):
            for row in joiner.take(record, wanted=since <= record.step.at < until):
                yield row
    for row in joiner.rest():
        yield row


async def latest(
    store: Store, limit: int, days: float, start: Place | None = None
) -> tuple[list[AuditRecord], Place | None]:
    """Decisions and operators' actions, newest first, and the place to go on from."""
    found: list[AuditRecord] = []
    first, scanned = when(clock() - (days + 1) * DAY).date(), 0
    last = min(start.day, _tomorrow()) if start else _tomorrow()
    async for day in _days(store, first, last, newest_first=True):
        unread = list(start.unread) if start and start.day == day else await _lengths(store, day)
        async for shard, record in _merged(store, day, [*unread], 32, newest_first=True):
            if not isinstance(record.step, Result):
                found.append(record)
            # Writes that needed no approval can outnumber decisions by any amount.
            if len(found) > limit or (scanned := scanned + 1) > MAX_SCAN:
                return found[:limit], Place(day, tuple(unread))
            unread[shard] -= 1
    return found, None


class _Joiner:
    """Turns records into rows, keeping each approval's row until its write has ended."""

    def __init__(self) -> None:
        self.waiting: dict[str | None, Row] = {}
        self._held: deque[Row] = deque()
        self._overtaken: dict[str | None, Row] = {}

    def take(self, record: AuditRecord, *, wanted: bool) -> list[Row]:
        step, ready = record.step, []
        joined = False
        if isinstance(step, Result) or (
            isinstance(step, ApprovalStep) and step.type == "withdrawn"
        ):
            if approval := self.waiting.pop(step.approval_id, None):
                approval.outcome = "not_run"
                if isinstance(step, Result):
                    _add_write(approval, step)
                    joined = True
            if late := self._overtaken.pop(step.approval_id, None):
                ready.append(late)
        if wanted and not joined:
            self._held.append(row := _row(record))
            if row.event == "approved":
                row.outcome, self.waiting[row.approval_id] = "not_yet", row
        while self._held and (self._held[0].outcome != "not_yet" or len(self._held) > MAX_HELD):
            row = self._held.popleft()
            if row.outcome == "not_yet":
                self._overtaken[row.approval_id] = row
            else:
                ready.append(row)
        return ready

    def rest(self) -> list[Row]:
        return [*self._overtaken.values(), *self._held]


def _row(record: AuditRecord) -> Row:
    step = record.step
    if isinstance(step, Action):
        return Row(when(step.at), step.action, step.by, detail=step.detail, run_id=record.run_id)
    row = Row(when(step.at), "write", tool=step.tool, run_id=record.run_id)
    row.approval_id, row.arguments = step.approval_id, step.arguments
    if isinstance(step, Result):
        _add_write(row, step)
    else:
        row.event, row.by, row.approved_by, row.key = step.type, step.by, step.approved_by, step.key
        row.comment, row.reason, row.detail = step.comment, step.reason, step.detail
    return row


def _add_write(row: Row, write: Result) -> None:
    row.outcome, row.reason, row.asked = write.status, write.cause, write.asked
    row.ran_at, row.ran_arguments = when(write.at), write.arguments
    row.idempotency_key = write.idempotency_key


def _tomorrow() -> date:
    """A worker's clock may be ahead of this one."""
    return when(clock() + DAY).date()


def _key(store: Store, shard: str, day: date) -> str:
    return store.key(shard, f"audit:{day}")


async def _days(
    store: Store, first: date, last: date, *, newest_first: bool = False
) -> AsyncIterator[date]:
    """The days that may have records. Empty stretches are ruled out whole."""
    days = [first + timedelta(n) for n in range((last - first).days + 1)]
    if newest_first:
        days.reverse()
    for start in range(0, len(days), 32):
        stretch = days[start : start + 32]
        names = [f"audit:{day}" for day in stretch]
        checks = [store.redis.call("EXISTS", *(store.key(s, n) for n in names)) for s in SHARDS]
        if any(await asyncio.gather(*checks)):
            for day in stretch:
                yield day


async def _lengths(store: Store, day: date) -> list[int]:
    lengths = [store.redis.call("LLEN", _key(store, shard, day)) for shard in SHARDS]
    return [await length for length in lengths]


async def _merged(
    store: Store, day: date, lengths: list[int], chunk: int, *, newest_first: bool = False
) -> AsyncIterator[tuple[int, AuditRecord]]:
    """The first `lengths` records of a day's lists in order of time, each with its shard."""
    starts = [deque(range(0, length, chunk)) for length in lengths]
    buffers: list[deque[bytes]] = [deque() for _ in SHARDS]
    heads: list[tuple[float, int, AuditRecord]] = []

    async def advance(shard: int) -> None:
        if not buffers[shard] and starts[shard]:
            start = starts[shard].pop() if newest_first else starts[shard].popleft()
            end = min(start + chunk, lengths[shard]) - 1
            read = await store.redis.call("LRANGE", _key(store, SHARDS[shard], day), start, end)
            buffers[shard].extend(reversed(read) if newest_first else read)
        if buffers[shard]:
            record = _decode(buffers[shard].popleft())
            heapq.heappush(heads, (record.step.at * (-1 if newest_first else 1), shard, record))

    await asyncio.gather(*map(advance, range(len(SHARDS))))
    while heads:
        _, shard, record = heapq.heappop(heads)
        yield shard, record
        await advance(shard)
