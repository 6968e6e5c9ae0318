"""Reading the indexes: which runs there are, and which approvals are pending."""

import asyncio
import heapq
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Iterator, Sequence
from functools import partial
from itertools import islice
from math import inf
from typing import get_args

from ringi.core.filing import by_address, by_email_id
from ringi.core.identity import SHARDS, run_id_of
from ringi.core.run import OpenCall, Run, State
from ringi.runtime.store import Store

FIRST_PAGE, PAGE = 64, 512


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
    parts = map(_scored, await asyncio.gather(*reads))
    return list(islice(heapq.merge(*parts, reverse=newest_first), limit))


async def walk(
    store: Store, indexes: Sequence[str], since: float = -inf, until: float = inf
) -> AsyncIterator[list[str]]:
    """All the members of some indexes, highest score first, in pages that grow."""
    keys = [store.key(shard, index) for shard in SHARDS for index in indexes]
    cursors = [_Cursor(store, key, since, until) for key in keys]
    await asyncio.gather(*(cursor.read_on() for cursor in cursors))
    heads = [(-cursor.ahead[0][0], n) for n, cursor in enumerate(cursors) if cursor.ahead]
    heapq.heapify(heads)
    size = FIRST_PAGE
    while heads:
        page: list[str] = []
        while heads and len(page) < size:
            cursor = cursors[n := heapq.heappop(heads)[1]]
            page.append(cursor.ahead.popleft()[1])
            if cursor.ahead or await cursor.read_on():
                heapq.heappush(heads, (-cursor.ahead[0][0], n))
        yield page
        size = min(size * 2, PAGE)


class _Cursor:
    """A place in one shard of one index."""

    def __init__(self, store: Store, key: str, since: float, until: float) -> None:
        self.ahead: deque[tuple[float, str]] = deque()
        self._read = partial(store.redis.call, "ZREVRANGEBYSCORE", key)
        self._since, self._until = since, until
        self._size = FIRST_PAGE // 4
        self._ties = 0
        """Members already read whose score is `until`: many runs can share a millisecond."""

    async def read_on(self) -> bool:
        if self._size:
            bounds = self._until, self._since, "WITHSCORES", "LIMIT", self._ties, self._size
            for score, member in _scored(await self._read(*bounds)):
                self._ties, self._until = self._ties + 1 if score == self._until else 1, score
                self.ahead.append((score, member))
            self._size = min(self._size * 4, PAGE) if len(self.ahead) == self._size else 0
        return bool(self.ahead)


async def find(
    store: Store,
    *,
    states: Sequence[State] = (),
    reason: str | None = None,
    address: str | None = None,
    email_id: str | None = None,
    unresolved: bool = False,
    since: float = -inf,
    until: float = inf,
) -> AsyncIterator[Run]:
    """Runs that match every filter, newest first. Only those that match are loaded."""
    # A run passes a filter by being in any of its indexes. The narrowest filters come first.
    filters: list[Sequence[str]] = []
    if email_id:
        filters.append([by_email_id(name) for name in (email_id, f"<{email_id}>")])
    if unresolved:
        filters.append(["unknown"])
    if address:
        filters.append(by_address(address))
    if reason:
        filters.append([f"reason:{reason}"])
    filters.append([f"state:{state}" for state in states or get_args(State)])

    # A sender's index is by record time, so for them the index of states has to say when.
    by_record_time = address and not (email_id or unresolved)
    pages = walk(store, filters[0], *() if by_record_time else (since, until))
    seen: set[str] = set()
    async for page in pages:
        for indexes in filters[1:]:
            bounds = (since, until) if indexes is filters[-1] else (-inf, inf)
            page = await _listed_in(store, indexes, page, *bounds)
        # A run that changes state meanwhile can be met in two indexes.
        for run in await store.load_all(i for i in dict.fromkeys(page) if i not in seen):
            yield run
        seen.update(page)


async def _listed_in(
    store: Store, indexes: Sequence[str], run_ids: list[str], since: float, until: float
) -> list[str]:
    by_shard = defaultdict(list)
    for run_id in run_ids:
        by_shard[run_id[0]].append(run_id)
    reads = [
        (ids, store.redis.call("ZMSCORE", store.key(shard, index), *ids))
        for shard, ids in by_shard.items()
        for index in indexes
    ]
    listed = {
        run_id
        for ids, read in reads
        for run_id, score in zip(ids, await read, strict=True)
        if score is not None and since <= float(score) <= until
    }
    return [run_id for run_id in run_ids if run_id in listed]


def _scored(found: list[bytes]) -> Iterator[tuple[float, str]]:
    return zip(map(float, found[1::2]), map(bytes.decode, found[::2]), strict=True)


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
