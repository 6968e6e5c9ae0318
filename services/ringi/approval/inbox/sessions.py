"""Which links have been used and which sessions are open, in Redis so that replicas agree."""

import asyncio
import secrets

from msgspec.structs import replace

from ringi.approval.inbox.passes import LINK_SECONDS, MAX_SESSION_HOURS, Pass
from ringi.core.identity import digest
from ringi.runtime.clock import clock
from ringi.runtime.store import Store


class Sessions:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._call = store.redis.call

    async def spent(self, link: Pass) -> bool:
        used, cut_off = await asyncio.gather(
            self._call("EXISTS", self._link_key(link)),
            self._call("GET", self._key("cut-off", link.person)),
        )
        return bool(used) or link.expires <= max(clock(), float(cut_off or 0))

    async def open(self, link: Pass) -> Pass | None:
        """Trade a link for a session. None if someone else got there first."""
        expires = clock() + min(link.hours, MAX_SESSION_HOURS) * 3600
        session = replace(link, id=secrets.token_hex(16), expires=expires)
        claim = ("SET", self._link_key(link), session.id, "NX", "GET", "EX", 2 * LINK_SECONDS)
        # Our own id comes back when the command had to be sent twice.
        if await self._call(*claim, durable=True) not in (None, session.id.encode()):
            return None
        key = self._key("sessions", link.person)
        await asyncio.gather(
            self._call("ZREMRANGEBYSCORE", key, "-inf", clock()),
            self._call("ZADD", key, expires, session.id),
            self._call("EXPIRE", key, MAX_SESSION_HOURS * 3600),
        )
        return session

    async def is_open(self, session: Pass) -> bool:
        expires = await self._call("ZSCORE", self._key("sessions", session.person), session.id)
        return float(expires or 0) > clock()

    async def close(self, session: Pass) -> None:
        await self._call("ZREM", self._key("sessions", session.person), session.id, durable=True)

    async def close_all(self, person: str) -> None:
        """End a person's sessions, and void the links made for them so far."""
        latest = clock() + LINK_SECONDS
        await self._call("SET", self._key("cut-off", person), latest, "EX", 2 * LINK_SECONDS)
        await self._call("DEL", self._key("sessions", person), durable=True)

    def _key(self, name: str, person: str) -> str:
        return self._store.fleet_key(f"inbox:{name}:{digest(person.strip().casefold())}")

    def _link_key(self, link: Pass) -> str:
        return self._store.fleet_key(f"inbox:link:{digest(link.key, link.id)}")
