"""Finding the Redis primary for a key, and refusing one that could lose a run."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from redis.asyncio import Connection
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.crc import key_slot
from redis.exceptions import ConnectionError, RedisError, ResponseError, TryAgainError

from ringi.errors import RingiError
from ringi.runtime.telemetry.logs import log

Address = tuple[str, int]
TIMEOUT = 5


class UnsafeRedis(RingiError):
    """A Redis that could evict or forget runs."""


@dataclass(frozen=True)
class Durability:
    """What a write on one primary must wait for before it counts."""

    syncs_itself: bool
    replicas: int


class Nodes:
    """One server, a Sentinel group or a cluster, behind one question: who has this key?"""

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            scheme, _, variant = parts.scheme.partition("+")
            login, at, hosts = parts.netloc.rpartition("@")
            self._group = parts.path.strip("/") if variant == "sentinel" else None
            path = "" if self._group else parts.path
            seeds: list[dict[str, Any]] = [
                dict(parse_url(f"{scheme}://{login}{at}{host}{path}?{parts.query}"))
                for host in hosts.split(",")
            ]
            self._seeds = [(seed.pop("host"), seed.pop("port", 6379)) for seed in seeds]
        except (ValueError, KeyError):
            raise RingiError(
                "RINGI_REDIS is not a Redis URL. Write it as redis://host:port, "
                "rediss://user:password@host:port or redis+sentinel://host:port,host:port/NAME."
            ) from None
        self._options = seeds[0]
        self._class = self._options.pop("connection_class", Connection)
        self._primary = self._seeds[0]
        self._slots: list[tuple[int, int, Address]] = []

    def __str__(self) -> str:
        return ",".join(f"{host}:{port}" for host, port in self._seeds)

    @property
    def fails_over(self) -> bool:
        return self._group is not None

    @property
    def primaries(self) -> set[Address]:
        return {address for _, _, address in self._slots} or {self._primary}

    def primary_of(self, key: str) -> Address:
        if self._slots:
            slot = key_slot(key.encode())
            for first, last, address in self._slots:
                if first <= slot <= last:
                    return address
        return self._primary

    def connection(self, address: Address) -> Connection:
        # The client's own retries would resend a whole pipeline behind our back.
        options = {"socket_timeout": None, "protocol": 2, "retry": Retry(NoBackoff(), 0)}
        connection: Connection = self._class(
            host=address[0], port=address[1], **self._options | options
        )
        return connection

    def explain(self, error: BaseException) -> str:
        if isinstance(error, RingiError):
            return str(error)
        cause = str(error).rstrip(".") or "it did not answer"
        return f"Cannot use Redis at {self}: {cause}. Check that it is running, and RINGI_REDIS."

    async def discover(self) -> None:
        """Ask who the primaries are now."""
        if self._group:
            self._primary = await self._ask_sentinels(self._group)
            return
        *others, last = dict.fromkeys([*self._seeds, *(a for _, _, a in self._slots)])
        for address in others:
            with suppress(RedisError, OSError):
                await self._ask_node(address)
                return
        await self._ask_node(last)

    async def _ask_node(self, address: Address) -> None:
        async with self._visit(address, TIMEOUT) as connection:
            if (await info_of(connection)).get("cluster_enabled") == "1":
                slots = await ask(connection, "CLUSTER", "SLOTS")
                self._slots = [
                    (first, last, (primary[0].decode() or address[0], primary[1]))
                    for first, last, primary, *_ in slots
                ]
            self._primary = address

    async def _ask_sentinels(self, group: str) -> Address:
        """A Sentinel that is cut off with the old primary still names it, so most must agree."""

        async def view_of(sentinel: Address) -> Address:
            async with self._visit(sentinel, 2) as connection:
                found = await ask(connection, "SENTINEL", "MASTER", group)
            view = dict(zip(found[::2], found[1::2], strict=True))
            if b"failover_in_progress" in view[b"flags"]:
                raise TryAgainError("a failover is in progress")
            return view[b"ip"].decode(), int(view[b"port"])

        views = await asyncio.gather(*map(view_of, self._seeds), return_exceptions=True)
        errors = [view for view in views if isinstance(view, BaseException)]
        for error in errors:
            if isinstance(error, TryAgainError):
                raise error
        for view, votes in Counter(views).items():
            if isinstance(view, tuple) and votes > len(views) / 2:
                return view
        raise errors[0] if errors else ConnectionError("the Sentinels disagree")

    @asynccontextmanager
    async def _visit(self, address: Address, seconds: float) -> AsyncIterator[Connection]:
        connection = self.connection(address)
        try:
            async with asyncio.timeout(seconds):
                yield connection
        finally:
            await connection.disconnect(nowait=True)


async def ask(connection: Connection, *command: str) -> Any:
    await connection.send_command(*command)
    return await connection.read_response()


async def inspect(connection: Connection, *, warn: bool = False) -> Durability:
    """Check that a primary keeps what it is given."""
    info = await info_of(connection)
    if info["role"] != "master":
        raise ConnectionError("it is a replica, not a primary")
    where = f"Redis at {connection.host}:{connection.port}"
    unsafe = []
    if (policy := info.get("maxmemory_policy")) != "noeviction":
        unsafe.append(
            f"{where} could evict runs (maxmemory-policy is {policy}). "
            "Set `maxmemory-policy noeviction`."
        )
    if info.get("aof_enabled") != "1":
        unsafe.append(
            f"{where} would forget runs in a crash (appendonly is off). "
            "Set `appendonly yes` and `appendfsync always`."
        )
    try:
        found = await ask(connection, "CONFIG", "GET", "*appendfsync*")
    except ResponseError:
        found = []
    config = dict(zip(found[::2], found[1::2], strict=True))
    always = config.get(b"appendfsync") == b"always"
    syncs_itself = always and config.get(b"no-appendfsync-on-rewrite") != b"yes"
    can_wait = tuple(map(int, info["redis_version"].split(".")[:2])) >= (7, 2)
    if not syncs_itself and (config.get(b"appendfsync") == b"no" or not can_wait):
        unsafe.append(
            f"{where} could forget its latest writes in a crash. Set `appendfsync always`."
        )
    if unsafe:
        raise UnsafeRedis("\n".join(unsafe))
    if warn and config and not always:
        log.warning("every commit will wait up to a second for Redis; set appendfsync always")
    replicas = sum("state=online" in value for name, value in info.items() if name[:5] == "slave")
    return Durability(syncs_itself, replicas)


async def info_of(connection: Connection) -> dict[str, str]:
    lines = (await ask(connection, "INFO")).decode().splitlines()
    return dict(line.split(":", 1) for line in lines if ":" in line)
