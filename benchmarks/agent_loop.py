"""The agent that the peers share, so that they differ only in how they make it durable.

Model calls go through the official SDK by its cheapest route: the aiohttp transport, no spans,
and the raw response, which skips building models that a checkpoint would only turn back into JSON.
"""

import json
from collections.abc import Awaitable, Callable
from functools import cache
from typing import Any

from anthropic import AsyncAnthropic, DefaultAioHttpClient

from benchmarks import workload

Json = dict[str, Any]

_FUNCTIONS: dict[str, Callable[..., Awaitable[object]]] = {
    "lookup_stock": workload.lookup_stock,
    "place_order": workload.place_order,
}
_PARAMETERS = {
    "lookup_stock": {"item_code": {"type": "string"}},
    "place_order": {"item_code": {"type": "string"}, "qty": {"type": "integer"}},
}
_TOOLS: Any = [
    {
        "name": name,
        "description": _FUNCTIONS[name].__doc__,
        "input_schema": {"type": "object", "properties": fields, "required": list(fields)},
    }
    for name, fields in _PARAMETERS.items()
]


@cache
def _client() -> AsyncAnthropic:
    # The address and the key come from `Site.environment`.
    return AsyncAnthropic(http_client=DefaultAioHttpClient(), max_retries=0, open_telemetry=False)


def opening(email: workload.Email) -> Json:
    """Return the first message of the conversation about an email."""
    content = f"From: {email.sender}\nSubject: {email.subject}\n\n{email.text}"
    return {"role": "user", "content": content}


async def ask_model(messages: list[Any]) -> Json:
    """Return the model's next message."""
    response = await _client().messages.with_raw_response.create(
        model=workload.MODEL,
        max_tokens=1024,
        system=workload.INSTRUCTIONS,
        tools=_TOOLS,
        messages=messages,
    )
    return {"role": "assistant", "content": json.loads(await response.read())["content"]}


def call_in(message: Json) -> Json | None:
    """Return the tool call in one of the model's messages, which never holds two."""
    return next((block for block in message["content"] if block["type"] == "tool_use"), None)


def needs_approval(call: Json) -> bool:
    return bool(call["name"] == "place_order")


async def run_tool(call: Json) -> Json:
    """Run a tool call, and return the message that carries its result."""
    result = await _FUNCTIONS[call["name"]](**call["input"])
    block = {"type": "tool_result", "tool_use_id": call["id"], "content": json.dumps(result)}
    return {"role": "user", "content": [block]}


async def converse(
    first: Json,
    ask: Callable[[list[Json]], Awaitable[Json]],
    use: Callable[[Json], Awaitable[Json]],
    approval: Callable[[], Awaitable[object]],
) -> Json:
    """Run the agent to its final message, with a contender's durable form of each step."""
    messages = [first]
    while call := call_in(reply := await ask(messages)):
        if needs_approval(call):
            await approval()
        messages = [*messages, reply, await use(call)]
    return reply
