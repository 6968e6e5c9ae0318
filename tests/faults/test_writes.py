"""Writes that fail, and writes of which nobody knows whether they did."""

import asyncio
from dataclasses import replace

from ringi import NotPerformed, tool
from ringi.testing import attempts, text, tool_call
from tests.faults.desk import KEYED, PLAIN, Desk
from tests.world import World, agent_with

HANG = object()


def in_turn(**faults: list):
    """For each ref, what its successive calls raise. None lets one through."""

    async def strike(ref: str) -> None:
        fault = faults[ref].pop(0) if faults.get(ref) else None
        if fault is HANG:
            await asyncio.Event().wait()
        if fault:
            raise fault

    return strike


def turns_for(world: World, ref: str) -> int:
    return sum(request.conversation.mentions(f" {ref} ") for request in world.model.requests)


async def test_an_order_whose_answer_is_lost_is_placed_once(desk: Desk, world: World) -> None:
    lost = {"timeout": HANG, "reset": ConnectionResetError()}
    desk.orders.after = in_turn(**{f"{t}-{k}": [lost[k]] for k in lost for t in (PLAIN, KEYED)})
    replica = await world.serve(desk.orders.agent(timeout=0.5))
    counted = await replica.metric("ringi_unknown_outcomes_total")

    await desk.post(desk.email(f"{name}-{how}", name) for how in lost for name in (PLAIN, KEYED))

    outcomes = await desk.kept_its_promises()
    assert desk.orders.placed == dict.fromkeys(outcomes, 1)
    for how in lost:
        [effect] = outcomes[ref := f"{KEYED}-{how}"].effects
        assert outcomes[ref].status == "drafted"
        assert desk.orders.calls.count((ref, effect.idempotency_key)) == 2
        # The model is not told either, since it would order again.
        assert outcomes[ref := f"{PLAIN}-{how}"].reason == "outcome_unknown"
        assert turns_for(world, ref) == 2
    assert await replica.metric("ringi_unknown_outcomes_total") == counted + 2


async def test_a_write_that_was_not_performed_is_approved_anew(desk: Desk, world: World) -> None:
    desk.orders.before = in_turn(a=[NotPerformed("The supplier is closed.")])
    await world.serve(desk.agent)

    outcome = await world.outcome(await desk.ask("a"))

    assert (outcome.status, desk.orders.placed) == ("drafted", {"a": 1})
    failed, succeeded = outcome.effects
    assert (failed.status, succeeded.status) == ("failed", "succeeded")
    assert failed.approval_id != succeeded.approval_id
    assert world.model.requests[-1].conversation.calls[1].result == "The supplier is closed."


async def test_not_performed_does_not_speak_for_an_earlier_attempt(
    desk: Desk, world: World
) -> None:
    desk.orders.after = in_turn(a=[ConnectionResetError()])
    desk.orders.before = in_turn(a=[None, NotPerformed("Busy."), NotPerformed("Busy.")])
    await world.serve(desk.agent)

    outcome = await world.outcome(await desk.ask("a", KEYED))

    assert (outcome.reason, desk.orders.placed) == ("outcome_unknown", {"a": 1})
    assert turns_for(world, "a") == 2


async def test_reconcile_can_prove_that_a_write_happened_but_never_that_it_did_not(
    desk: Desk, world: World
) -> None:
    def find(ref: str) -> str | None:
        if ref == "unsearchable":
            raise ConnectionError
        return f"Found {ref}." if desk.orders.placed[ref] else None

    desk.orders.after = in_turn(found=[OSError()], unsearchable=[OSError()])
    desk.orders.before = in_turn(missing=[OSError()])
    await world.serve(desk.orders.agent(reconcile=find))

    await desk.post(map(desk.email, ("found", "missing", "unsearchable")))

    outcomes = await desk.kept_its_promises()
    assert (outcomes["found"].status, outcomes["found"].effects[0].result) == (
        "drafted",
        "Found found.",
    )
    assert outcomes["missing"].reason == outcomes["unsearchable"].reason == "outcome_unknown"
    assert desk.orders.placed == {"found": 1, "unsearchable": 1}


async def test_a_reply_that_was_cut_short_orders_nothing_and_drafts_nothing(
    desk: Desk, world: World
) -> None:
    cut_call = tool_call(PLAIN, ref="half").stopping("truncated")
    world.model.will_reply(cut_call, when="call")
    world.model.will_reply(text("Dear Ms Sato, we will not").stopping("truncated"), when="draft")
    world.model.will_reply(attempts(cut_call, tool_call(PLAIN, ref="once")), "Done.", when="once")
    await world.serve(desk.agent)

    await desk.post(map(desk.email, ("call", "draft", "once")))

    outcomes = await desk.kept_its_promises()
    for outcome in (outcomes["call"], outcomes["draft"]):
        assert (outcome.reason, outcome.model_turns, outcome.draft) == ("truncated", 3, None)
    assert desk.orders.placed == {"once": 1}


async def test_a_waiting_run_keeps_its_prompt_and_its_thinking_through_a_deployment(
    desk: Desk, world: World
) -> None:
    @tool(name=PLAIN)
    async def compatible(ref: str, express: bool = False) -> str:
        return await desk.orders.place(ref)

    @tool(name=KEYED)
    async def incompatible(ref: str, warehouse: str) -> str:
        return await desk.orders.place(ref)

    thoughtful = tool_call(PLAIN, ref="kept").thinking("Short.").thinking(redacted=True)
    world.model.will_reply(thoughtful, "Done.", when="kept")
    world.model.will_reply("Hello.", when="newcomer")
    desk.approving = False
    old = await world.serve(desk.agent)
    for run in await desk.post([desk.email("kept"), desk.email("changed", KEYED)]):
        await world.request(run)
    await old.stop()

    await world.serve(replace(agent_with(compatible, incompatible), instructions="Be brief."))
    desk.approving = True

    outcomes = await desk.kept_its_promises()
    assert (outcomes["kept"].status, outcomes["changed"].reason) == ("drafted", "tool_changed")
    assert desk.orders.placed == {"kept": 1}
    first, second = (r.body for r in world.model.requests if r.conversation.mentions("kept"))
    assert (second["system"], second["tools"]) == (first["system"], first["tools"])
    # The scripted model has checked the signatures, as the real one would.
    blocks = [block["type"] for block in second["messages"][1]["content"]]
    assert blocks == ["thinking", "redacted_thinking", "tool_use"]

    await world.outcome(await world.send("A newcomer writes."))
    assert world.model.requests[-1].conversation.system.startswith("Be brief.")
