"""Steps that a command committed, left for a service to log and trace.

An operator's laptop has no collector and nothing scrapes it. If it kept a cancellation to itself,
that run's trace would never get its root. The note is a deadline, named ID#FIRST#END.
"""

from msgspec.structs import replace

from ringi.core.run import Run
from ringi.runtime.store import Store

MARK = "#"


async def leave(store: Store, before: Run, run: Run) -> None:
    if len(run.steps) > len(before.steps):
        note = MARK.join([run.id, str(len(before.steps)), str(len(run.steps))])
        await store.redis.call("ZADD", store.key(run.id, "deadlines"), 0, note)


async def collect(store: Store, note: str) -> tuple[Run, Run] | None:
    """The run's steps before and after, for the one service that is first to ask."""
    run_id, first, end = note.split(MARK)
    stored = await store.load(run_id)
    if not await store.redis.call("ZREM", store.key(run_id, "deadlines"), note) or not stored:
        return None
    run = stored.run
    return replace(run, steps=run.steps[: int(first)]), replace(run, steps=run.steps[: int(end)])
