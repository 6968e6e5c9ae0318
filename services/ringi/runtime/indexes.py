"""Reading the indexes that `core.filing` fills, each of which has a part in every shard."""

import asyncio
import heapq
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Iterator, Sequence
from functools import partial
from itertools import islice
from math import inf

from ringi.core.identity import SHARDS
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


async def listed_in(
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
