"""A model provider that is busy, rationed or closed to us."""

import asyncio
import time

from ringi.runtime.indexes import count
from ringi.testing import Conversation, http_error
from tests.faults.desk import Desk
from tests.world import World, eventually


async def provider_pause(world: World):
    return (await world.backend.controls.pauses()).get("provider")


async def test_a_retry_after_sent_to_one_planner_holds_them_all(desk: Desk, world: World) -> None:
    first = await world.serve(desk.agent, "planner")
    halfway = await desk.ask("halfway")
    await world.event("steps", run_id=halfway)
    world.model.fail(http_error(429, retry_after=600))
    await desk.ask("refused")
    pause = await eventually(lambda: provider_pause(world))
    await first.stop()

    new = await desk.ask("new")
    await world.serve(desk.agent)

    async def put_aside() -> float | None:
        return (await world.run(halfway)).resume_at

    assert await eventually(put_aside) >= pause.until >= pause.since + 600
    assert world.model.request_count == 2
    assert await world.backend.store.load(new) is None


async def test_a_queue_rides_out_a_busy_provider_with_no_step_used_up(
    desk: Desk, world: World
) -> None:
    for status in (429, 503, 529):
        world.model.fail(http_error(status, retry_after=0.5), times=40)
    world.model.replies_with(lambda seen: "Hello.")
    await desk.ask_many(500)

    await asyncio.gather(*(world.serve(desk.agent, "planner") for _ in range(2)))

    await world.event("outcomes", 500)
    assert {(o.status, o.model_turns) for o in world.seen["outcomes"]} == {("drafted", 1)}
    assert world.model.request_count >= 500 + 120


async def test_the_request_rate_is_shared_by_all_planners(desk: Desk, world: World) -> None:
    asked_at = []

    def note_the_time(seen: Conversation) -> str:
        asked_at.append(time.time())
        return "Hello."

    world.model.replies_with(note_the_time)
    world.env["RINGI_MODEL_REQUESTS_PER_MINUTE"] = "600"
    # A second planner gets its share only through wake-ups, so the first is kept small.
    await asyncio.gather(*(world.serve(desk.agent, "planner", concurrency=3) for _ in range(2)))
    began = time.time()

    await desk.ask_many(25)

    await world.event("outcomes", 25, status="drafted", model_turns=1)
    # A busy machine can only make a request later, so this cannot fail by chance.
    assert all(at >= began + n * 0.1 - 0.01 for n, at in enumerate(asked_at))


async def test_a_revoked_key_pauses_the_work_until_it_is_fixed(desk: Desk, world: World) -> None:
    world.model.fail(http_error(401), times=None)
    replica = await world.serve(desk.agent)
    counted = await replica.metric("ringi_model_errors_total", trouble="blocked")
    await desk.ask_many(3)
    pause = await eventually(lambda: provider_pause(world))
    assert pause.trouble == "blocked"
    assert "Check the API key" in pause.reason
    await eventually(lambda: replica.metric("ringi_paused", scope="provider_blocked"), "The alert")

    async def failed_twice() -> bool:
        return (await provider_pause(world)).strikes >= 1

    await eventually(failed_twice)
    assert await replica.metric("ringi_model_errors_total", trouble="blocked") >= counted + 2
    await desk.ask_many(60)

    async def failed_three_times() -> bool:
        return (await provider_pause(world)).strikes >= 2

    await eventually(failed_three_times)
    assert await count(world.backend.store, "state:active") < 30
    assert not world.seen["outcomes"]

    world.model.recover()

    await desk.all_were_drafted()
    assert {outcome.model_turns for outcome in world.seen["outcomes"]} == {3}
    assert await provider_pause(world) is None
