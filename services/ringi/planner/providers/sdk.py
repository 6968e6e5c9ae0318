"""Opens a vendor's official client, set up for thousands of slow calls at once."""

import os
from collections.abc import Awaitable, Callable
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal, TypeAlias
from urllib.parse import urlsplit

from ringi.errors import RingiError

if TYPE_CHECKING:
    from anthropic import AsyncAnthropic
    from httpx2 import Response
    from openai import AsyncOpenAI

Sdk = Literal["anthropic", "openai"]
Client: TypeAlias = "AsyncAnthropic | AsyncOpenAI"


def open_client(sdk: Sdk, base_url: str | None, api_key: str | None, timeout: float) -> Client:
    from ringi.planner.providers.transport import Transport

    if base_url:
        _check_url(base_url)
    options: dict[str, Any] = {
        "api_key": _key(sdk, base_url, api_key),
        "base_url": base_url or None,
        # Retries are scheduled in Redis, where they survive a restart and hold no worker.
        "max_retries": 0,
        # The provider puts one limit on the whole call. The transport's tells unreachable from
        # slow, and is long because a burst of new calls can keep the event loop busy for seconds.
        "timeout": None,
        "http_client": Transport(connect_seconds=min(timeout / 2, 60)),
    }
    client: Client
    if sdk == "anthropic":
        from anthropic import AsyncAnthropic

        # Its own span would count each call's tokens a second time.
        client = AsyncAnthropic(open_telemetry=False, **options)
    else:
        from openai import AsyncOpenAI

        client = AsyncOpenAI(**options)
    # Six headers that describe this machine to the vendor, for a tenth of the CPU of a call.
    client.platform_headers = dict  # type: ignore[method-assign]
    return client


def poster(sdk: Sdk, client: Client, path: str) -> Callable[[bytes], Awaitable["Response"]]:
    """The client's `post` to one path, with all but the body worked out once.

    Bytes in and bytes out: the SDK's typed methods walk every message and build a model of every
    block, which costs more than the rest of the call.
    """
    from httpx2 import Response

    url = client.base_url.copy_with(path=client.base_url.path.rstrip("/") + path)
    options = import_module(f"{sdk}._models").FinalRequestOptions.construct(
        method="post",
        url=str(url),
        idempotency_key="",  # Or it would make one up for each call, and never send it.
    )
    return lambda body: client.request(Response, options.model_copy(update={"content": body}))


def _key(sdk: Sdk, base_url: str | None, api_key: str | None) -> str:
    variable = f"{sdk.upper()}_API_KEY"
    key = (api_key or os.environ.get(variable, "")).strip()
    if not (key.isascii() and key.isprintable()):
        raise RingiError(
            "The model's API key holds characters that no key has. "
            f"Copy it again into RINGI_MODEL_API_KEY or {variable}."
        )
    if not key and not base_url:
        raise RingiError(
            f"There is no API key for the model. Set RINGI_MODEL_API_KEY or {variable}, "
            "or set RINGI_MODEL_BASE_URL to a local server that needs none."
        )
    return key or "no-key"


def _check_url(base_url: str) -> None:
    try:
        url = urlsplit(base_url)
        usable = url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise RingiError(
            "The model's base URL is not an HTTP address. "
            "Set RINGI_MODEL_BASE_URL to one such as http://127.0.0.1:8080/v1."
        )
