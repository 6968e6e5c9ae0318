"""What tracing and `ringi cost` take: `python -m tests.observability.measure`.

It uses a prefix of its own on the servers in RINGI_TEST_KAFKA and RINGI_TEST_REDIS.
"""

import asyncio
import os
import resource
import statistics
import tempfile
import time
from datetime import date, timedelta
from itertools import product
from pathlib import Path

import psutil

from ringi.core.identity import SHARDS
from ringi.testing import tool_call
from tests.observability.collector import Collector
from tests.world import World, open_world

RUNS, ROUNDS = 300, 3
MEASURES = ("runs", "turns", "input_tokens", "output_tokens", "cache_read_tokens", "nano_usd")
MEASURES += ("cache_write_tokens", "saved_nano_usd", "tools_nano_usd")


async def cpu_per_run(world: World, env: dict[str, str]) -> float:
    """Milliseconds, for three model turns and two lookups in `ringi serve all`."""
    replica = await world.spawn("all", "ringi.examples.weather:agent", **env)
    process, used = psutil.Process(replica.child.pid), 0.0
    for size in (RUNS // 3, RUNS):
        before = sum(process.cpu_times()[:2])
        letters = [world.client.prepare({"text": "Is it sunny?"}) for _ in range(size)]
        await world.client.post(letters)
        for letter in letters:
            await world.outcome(letter.run_id)
        await asyncio.sleep(1)
        used = sum(process.cpu_times()[:2]) - before
    await replica.stop()
    world.seen.clear()
    return used / RUNS * 1000


async def time_cost(world: World) -> None:
    store = world.backend.store
    days = [date.today() - timedelta(n) for n in range(400)]
    keys = [store.key(shard, f"cost:{day}") for day in days for shard in SHARDS]
    fields = product(("drafted", "handed_off"), ("anthropic:one", "openai:two"), MEASURES)
    words = [word for field in fields for word in ("|".join(field), 123456)]
    await asyncio.gather(*(store.redis.call("HSET", key, *words) for key in keys))
    try:
        for options in (["--days", 30], ["--days", 400, "--json"], ["--days", 400]):
            began, before = time.monotonic(), resource.getrusage(resource.RUSAGE_CHILDREN)
            assert (await world.cli("cost", *options)).code == 0
            cpu = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2])
            print("cost", *options, f"{time.monotonic() - began:.2f} s, {cpu:.2f} s of CPU")
    finally:
        await asyncio.gather(*(store.redis.call("DEL", key) for key in keys))


async def main(folder: Path, collector: Collector) -> None:
    servers = {f"RINGI_{name}": os.environ[f"RINGI_TEST_{name}"] for name in ("KAFKA", "REDIS")}
    async with open_world(servers, folder) as world:
        await time_cost(world)
        lookups = (tool_call("get_weather", location=city) for city in ("Tokyo", "Osaka"))
        world.model.will_reply(*lookups, "Sunny.")
        rounds = [
            (await cpu_per_run(world, {}), await cpu_per_run(world, collector.env))
            for _ in range(ROUNDS)
        ]
        for name, times in zip(("off", "on"), zip(*rounds, strict=True), strict=True):
            each = ", ".join(f"{ms:.2f}" for ms in times)
            print(f"tracing {name}: {statistics.median(times):.2f} ms of CPU a run ({each})")
        print(f"{len(collector.spans) / (ROUNDS * (RUNS + RUNS // 3)):g} spans a run")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, Collector() as receiver:
        asyncio.run(main(Path(scratch), receiver))
