"""Every control, with 100,000 stored runs. Run it with `-s` to see how long each one takes."""

import asyncio
import resource
import statistics
import time
from pathlib import Path

import pytest

from ringi.local.stack import Stack
from ringi.runtime.kafka.producer import Record
from ringi.runtime.telemetry.logs import configure_logs
from tests.operations.desk import ORDER, Desk, succeeds
from tests.operations.seeding import finished, seed
from tests.world import Ran, World, open_world

RUNS, LETTERS, TRIES = 100_000, 200, 3
FORM = "form@us.example"


def sender(number: int) -> str:
    """A web form sends a tenth of all mail, and everyone else ten emails or so."""
    return FORM if number % 10 == 0 else f"c{number % 10_000}@customer.example"


async def timed(world: World, *commands: tuple[object, ...]) -> Ran:
    """Print the median time of some commands, from the process's start to its exit."""
    walls, cpus = [], []
    for command in commands:
        began, used = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        ran = await succeeds(world, *command)
        walls.append(time.perf_counter() - began)
        cpus.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used)
    wall, cpu = statistics.median(walls), statistics.median(cpus)
    print(f"{wall:6.2f} s {cpu:6.2f} s CPU  ringi {' '.join(map(str, commands[0]))}", flush=True)
    return ran


async def try_every_control(world: World, stored: int) -> None:
    now, desk = time.time(), Desk(world)
    for start in range(0, stored, 1000):
        runs = [
            finished(n, sender(n), round(now - n * 20, 3), "step_limit" if n % 7 == 0 else None)
            for n in range(start, start + 1000)
        ]
        await seed(world.backend.store, runs)
    desk.line_drops = True
    world.model.will_reply(ORDER, "Ordered.")
    replica = await world.serve(desk.agent)
    waiting = [(await world.request(await world.send())).run_id for _ in range(TRIES)]
    unknown = [(await desk.approved_order()).run_id for _ in range(TRIES)]
    for run in unknown:
        await world.outcome(run)
    await world.backend.producer.send([Record("emails", b"k", b"{")] * LETTERS)
    await world.event("dead-letters", LETTERS)
    letter = world.seen["dead-letters"][0].id
    print(f"\nWith {stored} runs:")

    async def read(*command: object) -> list[dict]:
        return (await timed(world, *[(*command, "--json")] * TRIES)).json

    [status] = await read("status")
    assert sum(status["runs"].values()) == stored + 2 * TRIES
    assert len(await read("runs")) == len(await read("runs", "--reason", "step_limit")) == 50
    assert len(await read("runs", "--email-id", "e999")) == 1
    assert len(await read("runs", "--sender", FORM, "--until", "1h")) == 50
    assert await read("runs", "--reason", "step_limit", "--status", "drafted") == []
    assert len(await read("runs", "--unresolved")) == TRIES
    assert len(await read("dead-letters", "list")) == 50
    assert await read("dead-letters", "show", letter)
    assert await read("doctor")
    everything = await timed(world, ("runs", "--limit", 0, "--json"))
    assert everything.out.count("\n") == stored + 2 * TRIES

    await timed(world, *[("cancel", run) for run in waiting])
    await timed(world, *[("resolve", run, "--happened") for run in unknown])
    await timed(world, *[("retry", run) for run in unknown])
    await timed(world, ("pause", "writes"), ("pause", "intake"))
    await timed(world, ("resume", "writes"), ("resume", "intake"))
    await timed(world, *[("dead-letters", "redrive", letter)] * TRIES)
    await timed(world, *[("erase", sender(n)) for n in range(1, TRIES + 1)])
    assert f"Erased {stored // 10} run(s)" in (await timed(world, ("erase", FORM))).out

    began = time.perf_counter()
    assert (await replica.get("/metrics"))[0] == 200
    print(f"{time.perf_counter() - began:6.2f} s              GET /metrics")
    assert (await world.outcome(unknown[0], 2)).status == "drafted"


@pytest.mark.long
@pytest.mark.timeout(1800)
async def test_every_control_works_with_100_000_stored_runs(tmp_path: Path) -> None:
    configure_logs("error")
    stack = await asyncio.to_thread(Stack(tmp_path / "stack").__enter__)
    try:
        for stored in (RUNS, 1000):
            async with open_world(stack.env, tmp_path) as world:
                await try_every_control(world, stored)
    finally:
        stack.__exit__()
