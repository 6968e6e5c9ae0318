"""The cheapest model that can play the order run: Anthropic's Messages API on loopback.

It shares the cores with the contender and its CPU is counted for everyone, so it speaks just
enough HTTP for the SDK instead of using a web framework. It keeps no state about a run: the
number of assistant messages in a request says which of the three turns is due.

`python -m benchmarks.model PORT` serves it. `PUT /delay`, with seconds as the body, makes every
later call take that long.
"""

import asyncio
import gc
import re
import sys
from typing import Any, cast

import msgspec
import uvloop

_LENGTH = re.compile(rb"(?i)\r\ncontent-length: *(\d+)")
_ORDER = re.compile(rb"(\d+) units of (A-\d+)")


class _Message(msgspec.Struct):
    role: str
    content: msgspec.Raw  # Searched as bytes, so any wrapping around the email's text will do.


class _Request(msgspec.Struct):
    model: str
    messages: list[_Message]


_decode = msgspec.json.Decoder(_Request).decode


def reply_to(body: bytes) -> dict[str, Any]:
    """Return the next message of the order run, or raise ValueError if this is not one."""
    request = _decode(body)
    first = next((message for message in request.messages if message.role == "user"), None)
    order = _ORDER.search(first.content) if first else None
    if not order:
        raise ValueError("The first user message must ask for, say, '40 units of A-10037'.")
    qty, item_code = int(order[1]), order[2].decode()
    turn = sum(message.role == "assistant" for message in request.messages)
    calls = [
        {"name": "lookup_stock", "input": {"item_code": item_code}},
        {"name": "place_order", "input": {"item_code": item_code, "qty": qty}},
    ]
    if turn < len(calls):
        block = {"type": "tool_use", "id": f"toolu_{turn}", **calls[turn]}
    else:
        block = {"type": "text", "text": f"Thank you. We have ordered {qty} units of {item_code}."}
    return {
        "id": f"msg_{turn}",
        "type": "message",
        "role": "assistant",
        "model": request.model,
        "content": [block],
        "stop_reason": "tool_use" if turn < len(calls) else "end_turn",
        "stop_sequence": None,
        "usage": {"input_tokens": len(body) // 4, "output_tokens": 40},
    }


def _response(status: bytes, content: object) -> bytes:
    body = msgspec.json.encode(content)
    head = b"HTTP/1.1 %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
    return head % (status, len(body)) + body


class _Connection(asyncio.Protocol):
    delay = 0.0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.received = b""

    def data_received(self, data: bytes) -> None:
        self.received += data
        head, blank_line, body = self.received.partition(b"\r\n\r\n")
        length = _LENGTH.search(head)
        if not blank_line or (length and len(body) < int(length[1])):
            return
        self.received = b""
        try:
            self._answer(head, body)
        except ValueError as error:
            problem = {"type": "invalid_request_error", "message": str(error)}
            self._send(_response(b"400 Bad Request", {"type": "error", "error": problem}))

    def _answer(self, head: bytes, body: bytes) -> None:
        if head.startswith(b"PUT /delay "):
            _Connection.delay = float(body)
            self._send(_response(b"200 OK", self.delay))
        elif self.delay:
            response = _response(b"200 OK", reply_to(body))
            asyncio.get_running_loop().call_later(self.delay, self._send, response)
        else:
            self._send(_response(b"200 OK", reply_to(body)))

    def _send(self, response: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(response)


async def _serve(port: int) -> None:
    loop = asyncio.get_running_loop()
    # A burst opens all its connections at once, and one that is dropped retries a second later.
    server = await loop.create_server(_Connection, "127.0.0.1", port, backlog=4096)
    gc.freeze()
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(_serve(int(sys.argv[1])))
