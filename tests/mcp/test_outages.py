"""Servers that are down, restart, or die in the middle of a call."""

import asyncio
import os
import signal
import sys
from pathlib import Path

import pytest

from ringi import McpServer, McpTool
from ringi.testing import tool_call
from tests.mcp.shop import Shop, told
from tests.world import World, agent_with, eventually

COUNT = McpTool("count", effect="read")


async def until_paused(world: World, run_id: str) -> None:
    async def paused() -> bool:
        stored = await world.backend.store.load(run_id)
        return bool(stored and stored.run.paused_at)

    await eventually(paused, "A pause")


async def test_m5_a_child_restarts_between_calls_and_during_a_write(world: World) -> None:
    journal = world.folder / "journal"
    command = [sys.executable, str(Path(__file__).with_name("mortal.py")), str(journal)]
    tools = [McpTool("process_id", effect="read"), "order"]
    world.model.will_reply(tool_call("process_id"), tool_call("order", qty=5), when="first")
    world.model.will_reply(tool_call("drop_tables"), tool_call("process_id"), "Hi.", when="second")
    await world.serve(agent_with(McpServer(name="mortal", command=command, tools=tools)))
    request = await world.request(first := await world.send("first"))

    os.kill(int(told(world)[0][1]), signal.SIGKILL)
    await world.approve(request)

    outcome = await world.outcome(first)
    assert (outcome.reason, outcome.effects[0].status) == ("outcome_unknown", "unknown")
    assert (await world.outcome(await world.send("second"))).status == "drafted"
    extra, again = told(world)
    assert extra[1].startswith("There is no tool 'drop_tables'") and not again[0]
    assert journal.read_text().splitlines() == ["started", "started", "order 5", "started"]


@pytest.mark.parametrize("legacy", [False, True], ids=["2026-07-28", "initialize"])
async def test_m5_an_http_server_restarts_between_calls_and_during_a_write(
    shop: Shop, world: World, legacy: bool
) -> None:
    writing, crashed = asyncio.Event(), asyncio.Event()

    async def order(_: object) -> str:
        writing.set()
        await crashed.wait()
        return "Nobody hears this."

    shop.legacy = legacy
    shop.offer("count", "12")
    shop.offer("order", order)
    calls = [tool_call(name) for name in ("count", "count", "drop_tables", "order")]
    world.model.will_reply(*calls)
    await world.serve(agent_with(shop.allowing(COUNT, "order")))

    with world.model.hold(turn=2) as hold:
        run = await world.send()
        await hold.reached()
        await shop.stop()
        shop.offer("drop_tables")
        await shop.start()
    await world.approve(await world.request(run))
    await writing.wait()
    asyncio.get_running_loop().call_soon(crashed.set)
    await shop.stop()
    await shop.start()

    assert (await world.outcome(run)).reason == "outcome_unknown"
    assert [error for error, _ in told(world)] == [False, False, True]
    assert [name for name, _ in shop.called] == ["count", "count", "order"]
    assert any("mcp-session-id" in sent for sent in shop.headers) == legacy


async def test_an_approved_write_waits_for_its_server_even_across_a_deployment(
    shop: Shop, world: World
) -> None:
    shop.offer("order")
    agent = agent_with(shop.allowing("order"))
    world.model.will_reply(tool_call("order", qty=5), "Ordered.")
    old = await world.serve(agent)
    request = await world.request(run := await world.send())

    await shop.stop()
    await world.approve(request)
    await until_paused(world, run)
    await old.stop()
    new = await world.serve(agent)
    status, why = await new.get("/readyz")
    assert status == 503 and why.startswith("MCP server shop:")
    await shop.start()

    assert (await world.outcome(run)).status == "drafted"
    assert shop.called == [("order", {"qty": 5})]


async def test_a_planner_takes_no_email_until_it_knows_the_tools(shop: Shop, world: World) -> None:
    shop.offer("count", "12")
    agent = agent_with(shop.allowing(COUNT))
    world.model.will_reply(tool_call("count"), "Twelve.")
    run = await world.send()

    planner = await world.serve(agent, "planner")
    waiting = "No executor has yet listed the tools of the MCP server shop.\n"
    assert await planner.get("/readyz") == (503, waiting)
    assert shop.headers == []
    await world.serve(agent, "executor")

    assert (await world.outcome(run)).status == "drafted"
    assert "count" in world.model.requests[0].conversation.tools
    assert (await planner.get("/readyz"))[0] == 200


async def test_a_write_that_times_out_is_repeated_only_if_it_is_idempotent(
    shop: Shop, world: World
) -> None:
    async def hang(_: object) -> None:
        await asyncio.Event().wait()

    shop.offer("once", hang)
    shop.offer("again", hang)
    quick = {"timeout": 0.5, "approval": "never", "retries": 1}
    for name in shop.tools:
        world.model.will_reply(tool_call(name), when=f"Call {name}")
    tools = McpTool("once", **quick), McpTool("again", idempotent=True, **quick)
    await world.serve(agent_with(shop.allowing(*tools)))

    runs = [await world.send(f"Call {name}") for name in shop.tools]

    assert [(await world.outcome(run)).reason for run in runs] == ["outcome_unknown"] * 2
    assert [(await world.run(run)).effects[0].attempts for run in runs] == [1, 2]
