"""`ringi tools` and `ringi ask`, with the weather agent and the example in docs/mcp.md."""

import asyncio

from ringi import tool
from ringi.examples import weather
from ringi.testing import Conversation, tool_call
from tests.mcp.shop import Shop
from tests.test_docs import block
from tests.world import World, agent_with

QUESTION = "東京の天気を教えて"
CAREFUL = """
from dataclasses import replace
from ringi import Approval, tool
from ringi.examples.weather import over_mcp

@tool(approval=Approval(people=2))
def take_umbrella() -> None: ...

agent = replace(over_mcp.agent, tools=[over_mcp.server, take_umbrella])
"""


def forecaster(seen: Conversation):
    assert seen.mentions(QUESTION)
    if "get_weather" not in [call.name for call in seen.calls]:
        return tool_call("get_weather", location="東京")
    return f"[b]東京[/b]は {seen.calls[-1].json()['celsius']} 度です。\x1b[2J"


async def test_tools_lists_the_documented_agent(shop: Shop, world: World) -> None:
    shop.token = "s3cret"
    shop.offer("customers.find", schema={"type": "object", "additionalProperties": True})
    shop.offer("refund", schema={"type": "object", "properties": {"amount": {"type": "number"}}})
    (world.folder / "agent.py").write_text(block("docs/mcp.md", "Agent("))
    crm = {"CRM_URL": shop.allowing("any").url, "CRM_TOKEN": "s3cret"}

    table, rows = await asyncio.gather(
        world.cli("tools", "agent:agent", **crm), world.cli("tools", "--json", **crm)
    )

    assert "The MCP server crm speaks 2026-07-28." in table.out
    assert (table.code, rows.code) == (1, 1) and "cannot be used for add_note" in table.err
    facts = [(r["name"], r["source"], r["effect"], r["policy"], r["strict"]) for r in rows.json]
    assert facts == [
        ("today", "python", "read", "no approval", True),
        ("customers_find", "mcp:crm", "read", "no approval", False),
        ("refund", "mcp:crm", "write", "approval by rule, role finance", True),
        ("hand_off", "ringi", "none", "no approval", True),
    ]
    assert all(row["tokens"] > 0 for row in rows.json)


async def test_ask_prints_the_running_agents_steps_and_its_answer_as_text(world: World) -> None:
    world.env |= world.model.env(weather.agent.model)
    world.model.replies_with(forecaster)
    await world.serve(weather.agent)

    ran = await world.cli("ask", QUESTION)

    assert (ran.code, ran.out) == (0, "[b]東京[/b]は 22 度です。\\x1b[2J\n")
    assert "Asking weather, which is running." in ran.err
    assert 'get_weather {"location":"東京"} →' in ran.err and "made-up sample data" in ran.err


async def test_a_draft_that_copies_the_tags_around_its_email_is_sent_back(world: World) -> None:
    """As SmolLM2 did with this question."""
    world.model.replies_with(lambda seen: seen.user_texts[0] if seen.turn == 1 else "晴れです。")
    await world.serve(weather.agent)

    assert (await world.outcome(await world.send(QUESTION))).draft.text == "晴れです。"


async def test_ask_leaves_a_deployments_approval_to_its_approvers(world: World) -> None:
    @tool
    def order() -> None: ...

    world.model.will_reply(tool_call("order"), tool_call("hand_off", reason="It was refused."))
    await world.serve(agent_with(order))

    asking = asyncio.create_task(world.cli("ask", "Order one.", "--json"))
    await world.reject(request := await world.event("approvals", type="requested"))
    ran = await asking

    assert f"ringi approve {request.approval_id}" in ran.err
    assert (ran.code, ran.json[0]["reason"]) == (1, "model_hand_off")


async def test_ask_starts_a_stack_of_its_own_for_an_agent_that_is_not_running(world: World) -> None:
    world.env |= world.model.env(weather.agent.model)
    world.model.will_reply(tool_call("take_umbrella"))
    world.model.replies_with(forecaster)
    (world.folder / "careful.py").write_text(CAREFUL)
    await world.serve(agent_with())

    ran = await world.cli("ask", QUESTION, "careful:agent", "--approve")

    assert (ran.code, "22 度" in ran.out) == (0, True), ran.err
    assert "succeeded take_umbrella" in ran.err
    assert "throwaway" in ran.err and not world.seen["outcomes"]


async def test_ask_says_at_once_that_there_is_no_key(world: World) -> None:
    unset = ("RINGI_KAFKA", "RINGI_REDIS", "RINGI_MODEL", "RINGI_MODEL_BASE_URL")

    ran = await world.cli("ask", QUESTION, RINGI_MODEL_API_KEY="", **dict.fromkeys(unset, ""))

    assert ran.code == 1 and "OPENAI_API_KEY" in ran.err and "Starting" not in ran.err
