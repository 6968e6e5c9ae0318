"""The HTTP client that the SDKs are given: aiohttp, with nothing in between.

Their own `DefaultAioHttpClient` also takes each request through httpx2's cookies, redirects, auth
flows and streaming. Ringi uses none of those, and they are over a quarter of the CPU of a call.
"""

from functools import cache, cached_property
from typing import Any
from urllib.request import getproxies, proxy_bypass

import aiohttp
import httpx2


class Transport(httpx2.AsyncClient):
    """It never follows a redirect, which would take the key and the email somewhere new."""

    def __init__(self, connect_seconds: float) -> None:
        super().__init__(transport=httpx2.AsyncBaseTransport())
        self._connect_seconds = connect_seconds
        # aiohttp's `trust_env` would read the environment again, in a thread, for every call.
        self._proxy_for = cache(_proxy_for)

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            # No cap on connections: the planner's own concurrency is the limit.
            connector=aiohttp.TCPConnector(limit=0, ssl=httpx2.create_ssl_context()),
            timeout=aiohttp.ClientTimeout(sock_connect=self._connect_seconds),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    def build_request(self, method: str, url: httpx2.URL | str, **parts: Any) -> httpx2.Request:
        body = httpx2.ByteStream(parts.get("content") or b"")
        return httpx2.Request(method, url, headers=parts["headers"], stream=body)

    async def send(self, request: httpx2.Request, **_: Any) -> httpx2.Response:
        url = request.url
        async with self._session.request(
            request.method,
            str(url),
            headers=request.headers.multi_items(),
            data=request.read() or None,
            proxy=self._proxy_for(url.scheme, url.netloc),
            allow_redirects=False,
        ) as response:
            content = await response.read()
        return _AlreadyRead(request, response, content)

    async def aclose(self) -> None:
        if "_session" in vars(self):
            await self._session.close()


class _AlreadyRead(httpx2.Response):
    """Given `content`, a Response would stream it to itself through its decoders."""

    def __init__(
        self, request: httpx2.Request, got: aiohttp.ClientResponse, content: bytes
    ) -> None:
        stream = httpx2.ByteStream(content)
        super().__init__(got.status, headers=got.raw_headers, stream=stream, request=request)
        self._content, self.is_closed = content, True


def _proxy_for(scheme: str, server: bytes) -> str | None:
    proxies = {} if proxy_bypass(server.decode()) else getproxies()
    proxy = proxies.get(scheme) or proxies.get("all")
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy
