"""A run's steps as the messages of its conversation.

Models bind their thinking to everything before it, so the same steps must always give the same
bytes. Changing any wording here breaks the runs that are in progress during an upgrade.
"""

import msgspec

from ringi.core.conversation import (
    Media,
    Message,
    ModelMessage,
    ToolResult,
    ToolResults,
    UserMessage,
)
from ringi.core.run import Run
from ringi.core.steps import Note, Result, Turn
from ringi.mail import present


def messages_of(run: Run, media: tuple[Media, ...]) -> list[Message]:
    messages: list[Message] = [UserMessage(run.received.thread + present(run.email), media)]
    results = {result.call_id: result for result in run.results}
    turn = 0
    for step in run.steps:
        if type(step) is Note:
            messages.append(UserMessage(step.text))
        elif type(step) is Turn:
            turn += 1
            if not step.discarded:
                messages.append(ModelMessage(step.content))
            if step.calls:
                answers = (_told(results[f"{turn}.{i}"], c.ref) for i, c in enumerate(step.calls))
                messages.append(ToolResults(tuple(answers)))
    return messages


def _told(result: Result, ref: str) -> ToolResult:
    notes = []
    if result.repeats:
        notes.append("You already asked for this. Nothing ran again; this is the recorded result.")
    if result.asked:
        notes.append("An approver changed the arguments. Only the ones shown here were used.")
    told = result.result
    if notes:
        told = {"note": " ".join(notes), "arguments": result.arguments, "result": told}
    text = told if isinstance(told, str) and told else msgspec.json.encode(told).decode()
    return ToolResult(ref, text, result.status != "succeeded", result.media)
