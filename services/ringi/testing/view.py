"""What a script sees of a request, whichever protocol it came in."""

from dataclasses import dataclass
from typing import Any

import msgspec

from ringi.core.base import Json


@dataclass(frozen=True, slots=True)
class SeenTool:
    name: str
    description: str
    schema: Json
    strict: bool = False
    deferred: bool = False


@dataclass(frozen=True, slots=True)
class PastCall:
    """A call from an earlier turn, with its result."""

    name: str
    arguments: Any
    result: str
    is_error: bool
    turn: int

    def json(self) -> Any:
        """The result, parsed."""
        return msgspec.json.decode(self.result)


@dataclass(frozen=True, slots=True)
class Conversation:
    model: str
    system: str
    tools: dict[str, SeenTool]
    output: Json | None
    """The JSON Schema that the answer should match."""
    user_texts: list[str]
    """The email, then anything that was added later."""
    media: list[str]
    """The media types of the pictures and PDFs in messages and results."""
    calls: list[PastCall]
    turn: int
    """The model turn being asked for, from 1. A reply that was thrown away does not count."""
    parallel_calls: bool
    max_tokens: int | None

    def mentions(self, words: str) -> bool:
        return any(words in text for text in self.user_texts)


@dataclass(frozen=True, slots=True)
class Request:
    protocol: str
    """`anthropic`, `openai` or `openai-chat`."""
    headers: dict[str, str]
    """Names are in lower case."""
    raw: bytes
    body: Json
    conversation: Conversation
