"""The server's side of Chat Completions."""

import re

from ringi.core.base import Json
from ringi.testing import openai
from ringi.testing.replies import ScriptedCall, ScriptedReply
from ringi.testing.transcript import Transcript, parsed, require
from ringi.testing.view import Conversation

_STOPS = {
    "calls": "tool_calls",
    "answer": "stop",
    "truncated": "length",
    "refused": "content_filter",
}


def read(body: Json) -> tuple[Transcript, Conversation]:
    require("max_tokens" not in body, "Use max_completion_tokens, not max_tokens.")
    functions = [tool["function"] for tool in body.get("tools", [])]
    version = re.match(r"gpt-(\d+)(?:\.(\d+))?", body["model"])
    if functions and version and (int(version[1]), int(version[2] or 0)) >= (5, 4):
        require(body.get("reasoning_effort") == "none", "Tools need reasoning_effort none.")
    messages, system = body["messages"], ""
    if messages[0]["role"] in ("system", "developer"):
        messages, system = messages[1:], messages[0]["content"]
    output = body.get("response_format", {}).get("json_schema", {})
    transcript = openai.begin(body, system, functions, output)
    for message in messages:
        if message["role"] == "assistant":
            _read_model(transcript, message)
        elif message["role"] == "tool":
            openai.read_result(transcript, message["tool_call_id"], message["content"])
        else:
            transcript.user(openai.read_content(transcript, message["content"]))
    parallel = body.get("parallel_tool_calls", True)
    return transcript, transcript.finish(body["model"], parallel, body.get("max_completion_tokens"))


def _read_model(transcript: Transcript, message: Json) -> None:
    require(message.get("tool_calls") != [], "tool_calls may not be an empty list.")
    calls = [
        ScriptedCall(c["function"]["name"], parsed(c["function"]["arguments"]), c.get("id"))
        for c in message.get("tool_calls") or ()
    ]
    require(calls or message.get("content"), "An assistant message needs content or calls.")
    thought = message.get("reasoning_content")
    text = openai.read_content(transcript, message.get("content"))
    transcript.model([(thought, None)] if thought else [], text, calls)


def write(reply: ScriptedReply, transcript: Transcript, model: str) -> Json:
    message: Json = {"role": "assistant", "content": reply.text or None, "refusal": None}
    if thought := "".join(thought.text for thought in reply.thoughts if not thought.redacted):
        message["reasoning_content"] = thought
    message["tool_calls"] = [
        {"type": "function", "function": openai.function(call)}
        | ({"id": call.id} if call.id else {})
        for call in transcript.identify(reply.calls, [thought] if thought else [])
    ]
    stop = reply.stop or ("calls" if reply.calls else "answer")
    return {
        "id": f"chatcmpl-{transcript.turn}",
        "object": "chat.completion",
        "created": 0,
        "model": model,
        "choices": [{"index": 0, "message": message, "finish_reason": _STOPS.get(stop, stop)}],
        "usage": openai.usage(reply.usage, "prompt", "completion"),
    }
