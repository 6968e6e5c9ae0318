"""Logs, metrics and spans hold nothing that anyone wrote, even when everything goes wrong."""

import json
import logging
import re

from structlog.testing import capture_logs

from ringi.runtime.telemetry.logs import _Relay
from ringi.testing import attempts, http_error, raw_call, text, tool_call, tool_calls
from tests.observability.collector import Collector
from tests.observability.desk import WITH_MCP
from tests.world import World

EMAIL = {
    "id": "canary-id",
    "from": "canary-sender@canary.example",
    "to": ["canary-desk@us.example"],
    "subject": "canary-subject",
    "metadata": {"canary-key": "canary-value"},
}


async def test_no_content_or_secret_reaches_logs_metrics_or_spans(
    world: World, collector: Collector
) -> None:
    say = world.model.will_reply
    mistakes = tool_calls(
        tool_call("canary_invented_tool", item="canary-argument"),
        tool_call("lookup", canary_name="canary-argument"),
        raw_call("lookup", '{"canary-cut'),
        tool_call("lookup", item="canary-argument"),
        tool_call("get_weather", location="canary-city"),
    )
    stumbling = attempts(http_error(500), text("canary-draft").stopping("truncated"), mistakes)
    say(stumbling, tool_call("order", item="canary-argument"), "canary-draft", when="first")
    say(tool_call("refund", item="canary-argument"), when="second")
    leaving = tool_call("hand_off", reason="canary-reason"), tool_call("canary_skipped_tool")
    say(tool_calls(*leaving), when="third")
    say(text("canary-draft").stopping("canary_stop"), when="fourth")
    replica = await world.spawn(
        "all",
        WITH_MCP,
        RINGI_LOG_LEVEL="debug",
        RINGI_MODEL_API_KEY="canary-model-key",
        OTEL_EXPORTER_OTLP_HEADERS="x-key=canary-header,canary-malformed",
        **collector.env,
    )

    await world.publish("emails", b'{"canary-broken')
    await world.publish("decisions", b'{"by": "canary-forger"}')
    runs = [
        await world.send(f"{nth} canary-text", **EMAIL | {"id": f"canary-{nth[:2]}"})
        for nth in ("first", "second", "third", "fourth")
    ]
    request = await world.request(runs[0])
    edit = {"arguments": {"item": "canary-edit"}, "comment": "canary-comment"}
    await world.approve(request, "canary-approver@us.example", **edit)
    reasons = [(await world.outcome(run)).reason for run in runs]
    assert reasons == [None, "outcome_unknown", "model_hand_off", "model_error"]
    await world.event("dead-letters", 2)
    _, metrics = await replica.get("/metrics")
    await replica.stop()

    logs, spans = replica.child.output(), b"".join(collector.bodies).decode("latin-1")
    for output in (logs, metrics, spans):
        assert not re.findall(r".{0,200}(?:canary|a-secret-for-tests).{0,50}", output)
    assert "    POST /refunds !" in collector.outline(runs[1])

    lines = [json.loads(line) for line in logs.splitlines()]
    for run in runs:
        own = [line for line in lines if line.get("run_id") == run]
        assert {line["trace_id"] for line in own} == {collector.trace_of(run)[0].trace}
        steps = [line["seq"] for line in own if line["event"] == "step"]
        assert steps == list(range(1, len((await world.run(run)).steps)))
    handed_off = [(x["run_id"], x["reason"]) for x in lines if x["event"] == "handed off"]
    assert sorted(handed_off) == sorted(zip(runs[1:], reasons[1:], strict=True))
    relayed = {line["logger"]: line for line in lines if "logger" in line}
    assert relayed["shop"]["event"] == "refunds are slow"
    assert relayed["shop"]["run_id"] == relayed["warnings"]["run_id"] == runs[1]
    assert relayed["asyncio"]["error"] == "ValueError"


def test_a_library_that_formats_a_value_into_its_message_loses_the_value(tmp_path) -> None:
    (source := tmp_path / "site-packages.py").write_text('log.warning(f"Cannot parse {text}")')
    record = logging.LogRecord(
        "lib", logging.WARNING, str(source), 1, "Cannot parse 佐藤", (), None
    )
    with capture_logs() as lines:
        _Relay().emit(record)
    assert [line["event"] for line in lines] == ["Cannot parse …"]
