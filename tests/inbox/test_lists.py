"""The lists, and the pages behind their rows."""

import statistics
import time
from contextlib import AsyncExitStack

import pytest

from ringi.core.events import Cancelled
from ringi.local.stack import Stack
from ringi.runtime.settings import DAY
from ringi.runtime.store import clock
from tests.inbox import seeding
from tests.inbox.visitor import Desk, Visitor
from tests.world import open_world

ROWS = r'class="row"[^>]* href="(.*?)"'


async def walk(visitor: Visitor, path: str) -> list[str]:
    """Where every row of every page leads."""
    rows, more = [], [""]
    while more:
        page = await visitor.get(path + more[0])
        rows += page.find(ROWS)
        more = page.find(r'rel="next" href="(.*?)"')
    return rows


def request_of(run) -> str:
    return f"/inbox/requests/{run.steps[2].approval_id}"


async def test_paging_shows_every_row_once_and_in_order(desk: Desk) -> None:
    store, now = desk.world.backend.store, clock()
    # More than a page of them were asked in the same millisecond.
    pending = [seeding.waiting(now - max(age, 120)) for age in range(170, 0, -1)]
    times = [now - 200 * DAY, *(now - hours * 3600 for hours in range(110, 0, -1))]
    done = [seeding.written(seeding.decided(seeding.waiting(at), at), at) for at in times]
    await seeding.store_all(store, pending + done)
    await desk.open(services=["approval"])
    mika = await desk.signed_in("mika")

    oldest_first = sorted(pending, key=lambda run: (run.received.at, run.id))
    assert await walk(mika, "/inbox/") == [request_of(run) for run in oldest_first]
    assert await walk(mika, "/inbox/history") == [request_of(run) for run in reversed(done)]
    newest_first = reversed(done + oldest_first)
    assert await walk(mika, "/inbox/emails") == [f"/inbox/runs/{run.id}" for run in newest_first]
    assert "Pending 170" in (await mika.get()).text

    for path in ("?after=nan_", "emails?after=²", "history?after=2027-13-01", "history?after=_"):
        assert (await mika.get(f"/inbox/{path}")).status == 400
    for path in ("runs/x", "requests/-", f"requests/{pending[0].id}-0", f"runs/{'0' * 24}"):
        assert (await mika.get(f"/inbox/{path}")).status == 404


async def test_hand_offs_say_why_and_history_outlives_its_runs(desk: Desk) -> None:
    store, now = desk.world.backend.store, clock()
    unknown = seeding.written(seeding.decided(seeding.waiting(now), now), now, "unknown")
    cancelled = seeding.after(seeding.waiting(now - 9), now, Cancelled("ken", "<b>By phone</b>"))
    await seeding.store_all(store, [unknown, cancelled])
    await desk.open(services=["approval"])
    mika = await desk.signed_in("mika")

    listed = await mika.get("/inbox/hand-offs")
    assert "One email has a write that may or may not have happened." in listed.text
    assert "Cancelled by ken. <b>By phone</b>" in listed.text
    assert await walk(mika, "/inbox/hand-offs?unknown") == [f"/inbox/runs/{unknown.id}"]
    assert f"ringi resolve {unknown.id}" in (await mika.get(f"/inbox/runs/{unknown.id}")).text
    assert "The write was not made." in (await mika.get(request_of(cancelled))).text

    for run in (unknown, cancelled):
        assert await store.forget(await store.load(run.id))
    history = (await mika.get("/inbox/history")).text
    assert "order qty 100 Its email is no longer kept. mika Approved" in history
    assert "<b>By phone</b> ken Cancel" in history


@pytest.mark.long
@pytest.mark.timeout(900)
async def test_the_pages_with_fifty_thousand_pending(tmp_path) -> None:
    """Prints the table in docs/inbox.md. Run it with `-s`."""
    with Stack(tmp_path / "stack") as stack:
        async with open_world(stack.env, tmp_path) as world, AsyncExitStack() as cleanup:
            store, now = world.backend.store, clock()
            desk, prompt = Desk(world, cleanup), await seeding.save_prompt(store)
            await desk.open()
            mika, runs, columns = await desk.signed_in("mika"), [], []

            async def median_ms(path: str) -> float:
                seconds = []
                for _ in range(50):
                    started = time.perf_counter()
                    page = await mika.get(path)
                    seconds.append(time.perf_counter() - started)
                    assert page.status == 200
                return statistics.median(seconds) * 1000

            async def approval_ms() -> float:
                seconds, csrf = [], await mika.csrf()
                for _ in range(20):
                    request, started = await desk.request(), time.perf_counter()
                    page = await mika.decide(request, csrf=csrf, f_0="40")
                    seconds.append(time.perf_counter() - started)
                    assert "You approved this." in page.text
                    await world.outcome(request.run_id)
                return statistics.median(seconds) * 1000

            for total in (200, 50_000):
                while (seeded := len(runs)) < total:
                    times = [now - DAY + n for n in range(seeded, seeded + 200)]
                    batch = [seeding.waiting(at, n, prompt) for n, at in enumerate(times, 1)]
                    refused = [
                        seeding.decided(seeding.waiting(at), at, approve=False) for at in times[:60]
                    ]
                    ended = [seeding.after(run, now, Cancelled("ken")) for run in refused]
                    await seeding.store_all(store, batch + ended)
                    runs += [(run.received.at, request_of(run)) for run in batch]
                deep = f"/inbox/?after={runs[-52][0]}_g"
                assert f"Pending {total:,}" in (await mika.get()).text
                assert (await mika.get(deep)).find(ROWS) == [path for _, path in runs[-51:-1]]
                columns.append(
                    {
                        "Pending, first page": await median_ms("/inbox/"),
                        "Pending, last full page": await median_ms(deep),
                        "One request": await median_ms(runs[-1][1]),
                        "Hand-offs": await median_ms("/inbox/hand-offs"),
                        "History": await median_ms("/inbox/history"),
                        "Emails": await median_ms("/inbox/emails"),
                        "From approving an edit to the page with its answer": await approval_ms(),
                    }
                )
            for name in columns[0]:
                print(f"| {name} |", *(f"{column[name]:.0f} ms |" for column in columns))
