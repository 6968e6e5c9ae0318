"""Each process's HTTP port: metrics, health, readiness, and whatever a service adds."""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager

import uvicorn
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import BaseRoute, Route

from ringi.errors import RingiError
from ringi.runtime.telemetry.metrics import READY


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.closing = asyncio.Event()

    async def main_loop(self) -> None:
        """Uvicorn's own wakes ten times a second, to look for a signal and refresh the date."""
        await self.closing.wait()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are the host's: this port must keep answering while the worker drains."""
        yield


@asynccontextmanager
async def serve_http(
    host: str,
    port: int,
    problems: Callable[[], list[str]],
    routes: Sequence[BaseRoute],
    gauges: Callable[[], Awaitable[bytes]] | None = None,
) -> AsyncIterator[int]:
    """Serve in the background, and yield the port."""

    async def metrics(_: Request) -> Response:
        fleet = await gauges() if gauges else b""
        READY.set(not problems())
        return Response(generate_latest() + fleet, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def healthz(_: Request) -> Response:
        # An outage elsewhere is no reason to be restarted, so this says only that the loop turns.
        return PlainTextResponse("ok\n")

    async def readyz(_: Request) -> Response:
        found = problems()
        return PlainTextResponse("\n".join(found or ["ready"]) + "\n", 503 if found else 200)

    own = [Route("/metrics", metrics), Route("/healthz", healthz), Route("/readyz", readyz)]
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise RingiError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Set RINGI_HTTP_PORT to a free port."
        ) from None
    # Or, on asyncio's own loop, each body would wait 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    config = uvicorn.Config(
        Starlette(routes=[*own, *routes]),
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=1,
    )
    server = _Server(config)
    serving = asyncio.create_task(server.serve([listener]))
    try:
        yield listener.getsockname()[1]
    finally:
        server.closing.set()
        await serving
