"""Which processes are serving. Each says so in Redis, and is forgotten when it falls silent."""

import asyncio
import os
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import get_args

import msgspec
from msgspec.structs import replace

from ringi.core.base import Value
from ringi.core.run import Service
from ringi.runtime.clock import clock
from ringi.runtime.settings import Settings
from ringi.runtime.store import Store, new_token


class Replica(Value, frozen=True):
    id: str
    services: tuple[Service, ...]
    host: str
    pid: int
    started: float
    until: float = 0
    """It is presumed dead after this."""
    runs: int = 0
    problems: tuple[str, ...] = ()
    """Why it is not ready."""
    agent: str = ""


async def live_replicas(store: Store) -> list[Replica]:
    """Oldest first."""
    key, now = store.fleet_key("replicas"), clock()
    listed = [msgspec.json.decode(v, type=Replica) for v in await store.redis.call("HVALS", key)]
    # Long dead, so that this cannot undo the heartbeat of one that was merely late.
    if dead := [replica.id for replica in listed if replica.until < now - 600]:
        await store.redis.call("HDEL", key, *dead)
    return sorted((r for r in listed if r.until >= now), key=lambda r: (r.started, r.id))


def per_service(replicas: Sequence[Replica]) -> dict[Service, int]:
    return {name: sum(name in r.services for r in replicas) for name in get_args(Service)}


async def with_fleet_periods(settings: Settings, store: Store) -> Settings:
    """A shell that lacks the services' settings must not cut short what they mean to keep."""
    found = await store.redis.call("GET", store.fleet_key("periods"))
    return settings.model_copy(update=msgspec.json.decode(found or b"{}"))


class Heartbeat:
    def __init__(
        self,
        settings: Settings,
        store: Store,
        agent: str,
        services: Sequence[Service],
        load: Callable[[], int],
        problems: Callable[[], list[str]],
    ) -> None:
        self.id = new_token()
        host, pid = socket.gethostname(), os.getpid()
        self._replica = Replica(self.id, (*services,), host, pid, started=clock(), agent=agent)
        self._load = load
        self._problems = problems
        self._store = store
        self._redis = store.redis
        self._key = store.fleet_key("replicas")
        self._seconds = settings.lease_seconds
        self._periods = settings.model_dump_json(include={"dedupe_days", "audit_days"})

    async def beat(self) -> None:
        until, problems = clock() + self._seconds, tuple(self._problems())
        replica = replace(self._replica, until=until, runs=self._load(), problems=problems)
        await self._redis.call("HSET", self._key, self.id, msgspec.json.encode(replica))

    async def run(self) -> None:
        """Beat until cancelled, then sign off."""
        try:
            await self._redis.call("SET", self._store.fleet_key("periods"), self._periods)
            while True:
                await self.beat()
                await asyncio.sleep(self._seconds / 4)
        finally:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._redis.call("HDEL", self._key, self.id), 1)
