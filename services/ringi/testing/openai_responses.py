"""The server's side of OpenAI's Responses API."""

from itertools import groupby

from ringi.core.base import Json
from ringi.testing import openai
from ringi.testing.replies import ScriptedCall, ScriptedReply
from ringi.testing.transcript import Transcript, parsed, require, thoughts_of
from ringi.testing.view import Conversation

_INCOMPLETE = {"truncated": "max_output_tokens", "refused": "content_filter"}


def read(body: Json) -> tuple[Transcript, Conversation]:
    require("previous_response_id" not in body, "This server stores no responses.")
    output = body.get("text", {}).get("format", {})
    transcript = openai.begin(body, body.get("instructions", ""), body.get("tools", []), output)
    items = body["input"]
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    for is_model, side in groupby(items, key=_is_model):
        if is_model:
            _read_model(transcript, list(side))
            continue
        for item in side:
            if item.get("type") == "function_call_output":
                openai.read_result(transcript, item["call_id"], item["output"])
            else:
                transcript.user(openai.read_content(transcript, item["content"]))
    parallel = body.get("parallel_tool_calls", True)
    return transcript, transcript.finish(body["model"], parallel, body.get("max_output_tokens"))


def _is_model(item: Json) -> bool:
    return item.get("type") in ("reasoning", "function_call") or item.get("role") == "assistant"


def _read_model(transcript: Transcript, items: list[Json]) -> None:
    require(items[-1].get("type") != "reasoning", "A reasoning item needs the item after it.")
    thoughts: list[tuple[str, str | None]] = []
    calls, text = [], ""
    for item in items:
        if item.get("type") == "reasoning":
            summary = "".join(part["text"] for part in item["summary"])
            thoughts.append((summary, item.get("encrypted_content") or ""))
        elif item.get("type") == "function_call":
            calls.append(ScriptedCall(item["name"], parsed(item["arguments"]), item.get("call_id")))
        else:
            require("id" not in item or "phase" in item, "A message must keep its phase.")
            text += openai.read_content(transcript, item["content"])
    transcript.model(thoughts, text, calls)


def write(reply: ScriptedReply, transcript: Transcript, model: str) -> Json:
    thoughts = [thought.text for thought in thoughts_of(reply)]
    output: list[Json] = [
        {
            "type": "reasoning",
            "id": f"rs_{transcript.turn}_{position}",
            "summary": [{"type": "summary_text", "text": thought}] if thought else [],
            "encrypted_content": transcript.sign(position, thought),
        }
        for position, thought in enumerate(thoughts)
    ]
    if reply.text:
        output.append(
            {
                "type": "message",
                "id": f"msg_{transcript.turn}",
                "role": "assistant",
                "status": "completed",
                "phase": "commentary" if reply.calls else "final_answer",
                "content": [{"type": "output_text", "text": reply.text, "annotations": []}],
            }
        )
    for call in transcript.identify(reply.calls, thoughts):
        item = {"type": "function_call", "status": "completed"} | openai.function(call)
        output.append(item | {"call_id": call.id} if call.id else item)
    stop = reply.stop if reply.stop not in ("calls", "answer") else None
    return {
        "id": f"resp_{transcript.turn}",
        "object": "response",
        "created_at": 0,
        "model": model,
        "status": "incomplete" if stop else "completed",
        "incomplete_details": {"reason": _INCOMPLETE.get(stop, stop)} if stop else None,
        "error": None,
        "output": output,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": openai.usage(reply.usage, "input", "output"),
    }
