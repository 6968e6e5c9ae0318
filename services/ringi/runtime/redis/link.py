"""One shared, pipelined connection to each Redis primary.

Commands made while a pipeline is in flight form the next one, so a busy worker pays for one round
trip and one disk sync per batch. A command is resent until it is answered, so **every command
must be safe to repeat**. A durable one is answered only once it is on disk and on the replicas.
"""

import asyncio
import re
import time
from collections.abc import Callable, Sequence
from hashlib import sha1
from importlib.resources import files
from typing import Any, NamedTuple

import hiredis
from redis import exceptions as redis
from redis.asyncio import Connection

from ringi.errors import RingiError, Unreachable
from ringi.runtime.redis.nodes import TIMEOUT, Address, Durability, Nodes, ask, inspect
from ringi.runtime.settings import Settings
from ringi.runtime.telemetry.logs import log

Argument = str | bytes | int | float
pack_command: Callable[[Any], bytes] = hiredis.pack_command

SCRIPTS = {
    file.name.removesuffix(".lua"): file.read_text("utf-8")
    for file in files("ringi.runtime.redis").joinpath("lua").iterdir()
}
_SHAS = {name: sha1(source.encode()).hexdigest() for name, source in SCRIPTS.items()}

# Replies that say "not here" or "not now", as opposed to "never".
_PASSING = (
    redis.AskError,
    redis.ClusterDownError,
    redis.NoScriptError,
    redis.OutOfMemoryError,
    redis.ReadOnlyError,
    redis.TryAgainError,
)
_PASSING_WORDS = re.compile(
    r"^(BUSY|MISCONF|NOREPLICAS|OOM|READONLY|UNBLOCKED)|non local key|rehashing of slot"
)
_RECHECK_SECONDS = 2


class Command(NamedTuple):
    key: str
    packed: bytes
    durable: bool
    reply: asyncio.Future[Any]


class RedisLink:
    def __init__(self, settings: Settings, *, patience: float | None = None) -> None:
        """With `patience`, commands fail once an outage has lasted that long."""
        self.nodes = Nodes(settings.redis.get_secret_value())
        self.min_replicas = settings.redis_min_replicas
        self.up_since = float("-inf")
        """When the latest outage ended, on the monotonic clock."""
        self.problem: str | None = None
        self.linger: Callable[[], float] = lambda: 0
        """How long the next pipeline may wait for company."""
        self._down_since = 0.0
        self._patience = patience
        self._lanes: dict[Address, _Lane] = {}
        self._stranded: list[Command] = []
        self._resent: list[Command] = []
        self._recovery: asyncio.Task[None] | None = None
        self._prefix = settings.topic_prefix

    async def open(self) -> None:
        try:
            await self.nodes.discover()
            lanes = [self._lane(address) for address in self.nodes.primaries]
            async with asyncio.timeout(TIMEOUT):
                replicas = [(await lane.connect(warn=True)).replicas for lane in lanes]
        except (redis.AuthenticationError, redis.NoPermissionError) as error:
            raise RingiError(self.nodes.explain(error)) from None
        except (redis.RedisError, OSError) as error:
            raise Unreachable(self.nodes.explain(error)) from None
        if self.min_replicas is None:
            self.min_replicas = int(self.nodes.fails_over or any(replicas))

    async def close(self) -> None:
        if self._recovery:
            self._recovery.cancel()
        for lane in self._lanes.values():
            await lane.close()

    def call(
        self, name: str, key: str, *arguments: Argument, durable: bool = False
    ) -> asyncio.Future[Any]:
        return self._submit(key, (name, key, *arguments), durable)

    def script(
        self, name: str, keys: str | Sequence[str], *arguments: Argument, durable: bool = False
    ) -> asyncio.Future[Any]:
        """Run `lua/<name>.lua`. All the keys that it touches must share one hash tag."""
        keys = [keys] if isinstance(keys, str) else keys
        words = ("EVALSHA", _SHAS[name], len(keys), *keys, *arguments)
        return self._submit(keys[0], words, durable)

    def barrier(self, key: str, durability: Durability) -> list[tuple[Argument, ...]]:
        """The commands that end a durable pipeline."""
        waits: list[tuple[Argument, ...]] = []
        if not durability.syncs_itself:
            waits.append(("WAITAOF", 1, 0, 3000))
        if replicas := max(durability.replicas, self.min_replicas or 0):
            waits.append(("WAIT", replicas, 1000))
        # Waiting covers only this connection's writes. A repeated commit writes nothing, and a
        # read may have seen another worker's write, so there must be one here to wait for.
        tag = key[key.find("{") + 1 : key.find("}")] if "{" in key else key
        return [("SET", f"{self._prefix}:{{{tag}}}:barrier", ""), *waits] if waits else []

    def answered(self) -> None:
        # In a cluster, one primary's answer says nothing about another's outage.
        if self.problem and not self._stranded and all(c.reply.done() for c in self._resent):
            log.info("redis is back")
            self.problem, self.up_since, self._resent = None, time.monotonic(), []

    def strand(self, commands: list[Command], error: BaseException) -> None:
        """Hold unanswered commands until the primaries have been looked up again."""
        if not self.problem:
            log.warning("redis is unavailable", cause=f"{type(error).__name__}: {error}")
            self._down_since = time.monotonic()
        self.problem = self.nodes.explain(error)
        self._stranded += commands
        self._recovery = self._recovery or asyncio.create_task(self._recover())

    async def _recover(self) -> None:
        await asyncio.sleep(0.2)
        try:
            await self.nodes.discover()
        except Exception as error:
            self.problem = self.nodes.explain(error)
        stranded, self._stranded, self._recovery = self._stranded, [], None
        self._resent = stranded
        waited = time.monotonic() - self._down_since
        for command in stranded:
            if command.reply.done():
                continue
            if self._patience is not None and waited > self._patience:
                command.reply.set_exception(Unreachable(self.problem))
            else:
                self._lane(self.nodes.primary_of(command.key)).add(command)

    def _submit(self, key: str, words: tuple[Argument, ...], durable: bool) -> asyncio.Future[Any]:
        reply = asyncio.get_running_loop().create_future()
        self._lane(self.nodes.primary_of(key)).add(
            Command(key, pack_command(words), durable, reply)
        )
        return reply

    def _lane(self, address: Address) -> "_Lane":
        if address not in self._lanes:
            self._lanes[address] = _Lane(self, self.nodes.connection(address))
        return self._lanes[address]


class _Lane:
    """The queue and the connection for one primary."""

    def __init__(self, link: RedisLink, connection: Connection) -> None:
        self._link = link
        self._connection = connection
        self._queue: list[Command] = []
        self._flusher: asyncio.Task[None] | None = None
        self._durability = Durability(False, 0)
        self._inspected = 0.0

    def add(self, command: Command) -> None:
        self._queue.append(command)
        self._flusher = self._flusher or asyncio.create_task(self._flush())

    async def connect(self, *, warn: bool = False) -> Durability:
        if not self._connection.is_connected:
            await self._connection.connect()  # type: ignore[no-untyped-call]
            for source in SCRIPTS.values():
                await ask(self._connection, "SCRIPT", "LOAD", source)
        durability = await inspect(self._connection, warn=warn)
        if durability.replicas < self._durability.replicas:
            # A replica that has gone missing may be the new primary.
            await self._link.nodes.discover()
            if (self._connection.host, self._connection.port) not in self._link.nodes.primaries:
                raise redis.ConnectionError("it is no longer the primary")
        self._durability, self._inspected = durability, time.monotonic()
        return durability

    async def close(self) -> None:
        if self._flusher:
            self._flusher.cancel()
        await self._connection.disconnect(nowait=True)

    async def _flush(self) -> None:
        while self._queue:
            batch, self._queue = self._queue, []
            try:
                # Large batches get longer, so that slow is not mistaken for dead.
                size = sum(len(command.packed) for command in batch)
                async with asyncio.timeout(TIMEOUT + size / 5e6) as limit:
                    await self._exchange(batch, limit)
                self._link.answered()
            except Exception as error:
                await self._connection.disconnect(nowait=True)
                self._link.strand([c for c in batch if not c.reply.done()], error)
            if wait := self._link.linger():
                await asyncio.sleep(wait)
        self._flusher = None

    async def _exchange(self, batch: list[Command], limit: asyncio.Timeout) -> None:
        connection = self._connection
        if not connection.is_connected or time.monotonic() - self._inspected > _RECHECK_SECONDS:
            await self.connect()
        durable = next((command for command in batch if command.durable), None)
        barrier = self._link.barrier(durable.key, self._durability) if durable else []
        packed = [*(command.packed for command in batch), *map(pack_command, barrier)]
        await connection.send_packed_command(b"".join(packed), check_health=False)

        replies, now = [], asyncio.get_running_loop().time
        for _ in batch:
            # Large replies too: while they keep coming, sending it all again would only be slower.
            if (limit.when() or 0) < now() + TIMEOUT - 1:
                limit.reschedule(now() + TIMEOUT)
            try:
                replies.append(await connection.read_response())
            except redis.ResponseError as error:
                replies.append(error)
        for name, wanted, *_ in barrier:
            reply = await connection.read_response()
            if name != "SET" and (reply[0] if name == "WAITAOF" else reply) < wanted:
                who = "its disk" if name == "WAITAOF" else f"{wanted!r} replica(s)"
                raise redis.ConnectionError(f"{who} did not confirm a write")

        passing = None
        for command, reply in zip(batch, replies, strict=True):
            if command.reply.done():
                continue
            if not isinstance(reply, Exception):
                command.reply.set_result(reply)
            elif isinstance(reply, _PASSING) or _PASSING_WORDS.search(str(reply)):
                passing = reply
            else:
                command.reply.set_exception(RingiError(f"Redis refused a command: {reply}"))
        if passing:
            raise passing
