"""All that the audit is given: what is on the public topics, and what the order system did."""

import hmac
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import Struct

TOPICS = ("emails", "decisions", "approvals", "steps", "outcomes")


class Message(NamedTuple):
    value: bytes
    at: float = 0
    """When the broker appended it."""
    signature: bytes | None = None


class Write(Struct, frozen=True):
    """One entry in the ledger: something that really happened."""

    email: str
    tool: str
    arguments: dict[str, Any]
    key: str
    number: int = 0
    """The receipt that the tool is given."""
    at: float = 0


class Evidence(NamedTuple):
    topics: Mapping[str, Sequence[Message]]
    """Each of `TOPICS`, with every partition's messages in order."""
    ledger: Sequence[Write]
    secret: str
    """Of the one decision key."""


def sign(secret: str, value: bytes) -> bytes:
    """Written from the documented format, so that a bug in Ringi's own cannot vouch for itself."""
    return f"v1,drill={hmac.digest(secret.encode(), value, 'sha256').hex()}".encode()
