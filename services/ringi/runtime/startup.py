"""Starting while Kafka or Redis is away: a service waits for them, and says so."""

import asyncio
import time
from contextlib import AsyncExitStack, suppress

from ringi.errors import Unreachable
from ringi.runtime.backend import Backend, open_backend
from ringi.runtime.http import serve_http
from ringi.runtime.settings import Settings
from ringi.runtime.telemetry.logs import log


async def wait_for_backend(
    stack: AsyncExitStack, settings: Settings, port: int, stop: asyncio.Event
) -> Backend | None:
    """Open a service's backend on `stack`. None if `stop` is set before that can be done."""
    problems: list[str] = []
    async with AsyncExitStack() as meanwhile:
        while not stop.is_set():
            try:
                backend = await stack.enter_async_context(open_backend(settings, patience=None))
            except Unreachable as error:
                if not problems:
                    probes = serve_http(settings.http_host, port, lambda: problems, ())
                    await meanwhile.enter_async_context(probes)
                if problems != [str(error)]:
                    log.error("waiting to start", cause=str(error))
                problems[:] = [str(error)]
                with suppress(TimeoutError):
                    await asyncio.wait_for(stop.wait(), 1)
            else:
                if problems:
                    backend.redis.up_since = time.monotonic()
                await backend.store.check_rights()
                return backend
    return None
