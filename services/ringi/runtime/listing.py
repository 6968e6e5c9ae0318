"""Reading the indexes: which runs there are, and which approvals are pending."""

import asyncio
import heapq
from collections.abc import AsyncIterator, Sequence
from itertools import islice
from typing import get_args

from ringi.core.filing import by_address, by_email_id
from ringi.core.identity import SHARDS, run_id_of
from ringi.core.run import OpenCall, Run, State
from ringi.runtime.store import Store

PAGE = 200


async def count(store: Store, index: str) -> int:
    sizes = [store.redis.call("ZCARD", store.key(shard, index)) for shard in SHARDS]
    return sum(await asyncio.gather(*sizes))


async def members(
    store: Store,
    indexes: Sequence[str],
    limit: int,
    *,
    newest_first: bool = False,
    since: float | str = "-inf",
    until: float | str = "+inf",
) -> list[tuple[float, str]]:
    """The first scores and members of some indexes, merged over all shards."""
    bounds = (until, since, "BYSCORE", "REV") if newest_first else (since, until, "BYSCORE")
    reads = [
        store.redis.call("ZRANGE", store.key(s, index), *bounds, "LIMIT", 0, limit, "WITHSCORES")
        for s in SHARDS
        for index in indexes
    ]
    parts = [
        zip(map(float, found[1::2]), map(bytes.decode, found[::2]), strict=True)
        for found in await asyncio.gather(*reads)
    ]
    return list(islice(heapq.merge(*parts, reverse=newest_first), limit))


async def find(
    store: Store,
    *,
    states: Sequence[State] = (),
    reason: str | None = None,
    address: str | None = None,
    email_id: str | None = None,
    since: float = float("-inf"),
    until: float = float("inf"),
) -> AsyncIterator[Run]:
    """Runs that match every filter, newest first, read through the narrowest index."""
    indexes: Sequence[str] = [f"state:{state}" for state in states or get_args(State)]
    if email_id:
        indexes = [by_email_id(email_id)]
    elif address:
        indexes = by_address(address)
    elif reason:
        indexes = [f"reason:{reason}"]

    def matches(run: Run) -> bool:
        addresses = {(a or "").casefold() for a in (run.email.sender, run.email.reply_to)}
        return (
            (not states or run.state in states)
            and (not reason or (run.ending is not None and run.ending.reason == reason))
            and (not address or address.casefold() in addresses)
            and since <= run.received.at <= until
        )

    # A sender's index is by record time, which may be any amount before the run began.
    low, high = (float("-inf"), float("inf")) if address else (since, until)
    seen: set[str] = set()
    size = PAGE
    while True:
        page = await members(store, indexes, size, newest_first=True, since=low, until=high)
        for run in await store.load_all(member for _, member in page if member not in seen):
            if matches(run):
                yield run
        if len(page) < size:
            return
        # The next page starts at the last score again, since other runs may share it.
        high = page[-1][0]
        seen = {member for score, member in page if score == high}
        size = PAGE + len(seen)


async def pending(
    store: Store, limit: int, since: float | str = "-inf"
) -> list[tuple[Run, OpenCall]]:
    """Requests that await a decision, oldest first."""
    ids = [
        approval_id for _, approval_id in await members(store, ["approvals"], limit, since=since)
    ]
    runs = await store.load_all({run_id_of(approval_id) for approval_id in ids})
    calls = {call.approval_id: (run, call) for run in runs for call in run.calls if call.undecided}
    return [calls[approval_id] for approval_id in ids if approval_id in calls]
