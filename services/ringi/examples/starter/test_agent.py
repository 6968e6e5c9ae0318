"""Runs the agent on real Kafka and Redis, with a scripted model. It needs no key."""

import asyncio
from pathlib import Path

from agent import REFUNDS, agent

from ringi.client import Decision, load_settings, open_client
from ringi.local.stack import Stack
from ringi.serving import serving
from ringi.testing import ScriptedModel, tool_call


def test_a_lost_order_is_refunded_once_a_person_approves(tmp_path: Path) -> None:
    with Stack(tmp_path) as stack, ScriptedModel() as model:
        model.will_reply(
            tool_call("lookup_order", order_id="A-17"),
            tool_call("refund", order_id="A-17", usd=40),
            "We are sorry, and have refunded $40.",
        )
        asyncio.run(_story(stack, model))


async def _story(stack: Stack, model: ScriptedModel) -> None:
    settings = load_settings(stack.env | model.env(), decision_keys="test=secret", http_port=0)
    async with (
        asyncio.timeout(60),
        serving(agent, settings),
        open_client(settings) as client,
        client.events("approvals") as approvals,
        client.events("outcomes") as outcomes,
    ):
        await client.send((Path(__file__).parent / "emails/lost-order.eml").read_bytes())
        request = await anext(approvals)
        assert not REFUNDS

        await client.decide(Decision(request.approval_id, "approve", by="mika"))
        assert (await anext(outcomes)).status == "drafted"
        assert list(REFUNDS.values()) == [40]
