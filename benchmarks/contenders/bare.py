"""The agent loop in memory, with no durability and no approval: what the SDK alone costs.

Two workers, with 16 runs in flight in each.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from benchmarks.agent_loop import ask_model, converse, opening, run_tool
from benchmarks.contender import Contender
from benchmarks.worker import Runner, Workers
from benchmarks.workload import Email


class Bare(Contender):
    concurrency = 2 * 16
    runs = 4000
    warm_up = 300
    durable = False

    async def start(self) -> None:
        self.workers = await Workers.start(self.site, runner, count=2)


@asynccontextmanager
async def runner() -> AsyncIterator[Runner]:
    async def approved() -> None:
        pass

    async def run(email: Email) -> None:
        await converse(opening(email), ask_model, run_tool, approved)

    yield Runner(run)
