"""Which runs match a search, and which approvals are pending."""

from collections.abc import AsyncIterator, Sequence
from math import inf
from typing import get_args

from ringi.core.filing import by_address, by_email_id
from ringi.core.identity import run_id_of
from ringi.core.run import OpenCall, Run, State
from ringi.runtime.indexes import listed_in, members, walk
from ringi.runtime.store import Store


async def find(
    store: Store,
    *,
    states: Sequence[State] = (),
    reason: str | None = None,
    address: str | None = None,
    email_id: str | None = None,
    unresolved: bool = False,
    since: float = -inf,
    until: float = inf,
) -> AsyncIterator[Run]:
    """Runs that match every filter, newest first. Only those that match are loaded."""
    # A run passes a filter by being in any of its indexes. The narrowest filters come first.
    filters: list[Sequence[str]] = []
    if email_id:
        filters.append([by_email_id(name) for name in (email_id, f"<{email_id}>")])
    if unresolved:
        filters.append(["unknown"])
    if address:
        filters.append(by_address(address))
    if reason:
        filters.append([f"reason:{reason}"])
    filters.append([f"state:{state}" for state in states or get_args(State)])

    # A sender's index is by record time, so for them the index of states has to say when.
    by_record_time = address and not (email_id or unresolved)
    pages = walk(store, filters[0], *() if by_record_time else (since, until))
    seen: set[str] = set()
    async for page in pages:
        for indexes in filters[1:]:
            bounds = (since, until) if indexes is filters[-1] else (-inf, inf)
            page = await listed_in(store, indexes, page, *bounds)
        # A run that changes state meanwhile can be met in two indexes.
        for run in await store.load_all(i for i in dict.fromkeys(page) if i not in seen):
            yield run
        seen.update(page)


async def pending(
    store: Store, limit: int, since: float | str = "-inf"
) -> list[tuple[Run, OpenCall]]:
    """Requests that await a decision, oldest first."""
    ids = [
        approval_id for _, approval_id in await members(store, ["approvals"], limit, since=since)
    ]
    runs = await store.load_all({run_id_of(approval_id) for approval_id in ids})
    calls = {call.approval_id: (run, call) for run in runs for call in run.calls if call.undecided}
    return [calls[approval_id] for approval_id in ids if approval_id in calls]
