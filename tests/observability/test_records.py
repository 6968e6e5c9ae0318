"""One record for each step: stored, published, shown and exported."""

import asyncio

import msgspec

from ringi.testing import text, tool_call
from tests.observability.desk import agent
from tests.world import World


async def test_every_step_is_the_same_record_wherever_it_is_read(world: World) -> None:
    world.model.will_reply(
        tool_call("lookup", item="A-1").using(1000, 50),
        tool_call("order", item="A-1").using(1100, 50),
        text("Ordered.").using(1200, 50),
    )
    await world.serve(agent, prices={"claude-sonnet-5-6": {"input": 1, "output": 10}})
    await world.approve(await world.request(run := await world.send()))
    await world.event("steps", run_id=run, status="answer")

    shown, one, every = await asyncio.gather(
        world.cli("show", run), world.cli("show", run, "--steps"), world.cli("runs", "--steps")
    )
    published = sorted(world.seen["steps"], key=lambda step: step.seq)
    assert one.json == every.json == msgspec.json.decode(msgspec.json.encode(published))
    assert [(step["kind"], step["status"]) for step in one.json] == [
        ("model", "calls"),
        ("tool", "succeeded"),
        ("model", "calls"),
        ("approval", "requested"),
        ("approval", "approved"),
        ("tool", "succeeded"),
        ("model", "answer"),
    ]
    assert all(step["seconds"] >= 0 for step in one.json)
    turn, call, *_ = one.json
    assert (turn["usage"]["input_tokens"], turn["cost_usd"]) == (1000, "0.0015")
    assert (call["tool"], call["arguments"], call["result"]) == (
        "lookup",
        {"item": "A-1"},
        "12 of A-1",
    )
    for words in ('lookup {"item":"A-1"} → 12 of A-1', "by mika", "1000+50", "$0.0015"):
        assert words in shown.out
