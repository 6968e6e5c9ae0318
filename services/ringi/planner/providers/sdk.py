"""Opens a vendor's official client, set up for thousands of slow calls at once."""

import os
from typing import TYPE_CHECKING, Any, Literal, TypeAlias
from urllib.parse import urlsplit

from ringi.errors import RingiError

if TYPE_CHECKING:
    from anthropic import AsyncAnthropic
    from openai import AsyncOpenAI

Sdk = Literal["anthropic", "openai"]
Client: TypeAlias = "AsyncAnthropic | AsyncOpenAI"


def open_client(sdk: Sdk, base_url: str | None, api_key: str | None, timeout: float) -> Client:
    import httpx2

    if base_url:
        _check_url(base_url)
    options: dict[str, Any] = {
        "api_key": _key(sdk, base_url, api_key),
        "base_url": base_url or None,
        # Retries are scheduled in Redis, where they survive a restart and hold no worker.
        "max_retries": 0,
        # The provider puts one limit on the whole call. This one tells unreachable from slow,
        # and is long because a burst of new calls can keep the event loop busy for seconds.
        "timeout": httpx2.Timeout(None, connect=min(timeout / 2, 60)),
    }
    transport: dict[str, Any] = {
        # To aiohttp, 0 is no cap. The planner's own concurrency is the limit.
        "limits": httpx2.Limits(max_connections=0, keepalive_expiry=15),
        # A redirect would carry the key and the email to an address nobody configured.
        "follow_redirects": False,
    }
    if sdk == "anthropic":
        import anthropic

        return anthropic.AsyncAnthropic(
            http_client=anthropic.DefaultAioHttpClient(**transport),
            # Its own span would count each call's tokens a second time.
            open_telemetry=False,
            **options,
        )
    import openai

    return openai.AsyncOpenAI(http_client=openai.DefaultAioHttpClient(**transport), **options)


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
