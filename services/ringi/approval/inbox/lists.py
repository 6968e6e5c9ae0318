"""The pages that list things: pending requests, decisions, emails and hand-offs."""

from typing import get_args

from starlette.responses import Response

from ringi.approval.inbox.paging import PAGE, no_such_page, read_page
from ringi.approval.inbox.visit import Visit
from ringi.core.run import State
from ringi.runtime.indexes import count
from ringi.runtime.reports import audit


async def pending(visit: Visit) -> Response:
    after = visit.request.query_params.get("after")
    page = await read_page(visit.backend.store, ["approvals"], after)
    rows = [
        (run, call)
        for approval_id, run in page.rows
        for call in run.calls
        if call.approval_id == approval_id and call.undecided
    ]
    return await visit.page("pending", rows=rows, next=page.next)


async def history(visit: Visit) -> Response:
    store, after = visit.backend.store, visit.request.query_params.get("after")
    try:
        start = audit.Place.parse(after) if after else None
    except ValueError:
        raise no_such_page() from None
    records, end = await audit.latest(store, PAGE, visit.backend.settings.audit_days, start)
    runs = {run.id: run for run in await store.load_all({r.run_id for r in records if r.run_id})}
    rows = [(record.step, runs.get(record.run_id or "")) for record in records]
    return await visit.page("history", rows=rows, next=end)


async def emails(visit: Visit) -> Response:
    return await _runs(visit, "emails", [f"state:{state}" for state in get_args(State)])


async def hand_offs(visit: Visit) -> Response:
    index = "unknown" if "unknown" in visit.request.query_params else "state:handed_off"
    return await _runs(
        visit, "hand_offs", [index], unknown=await count(visit.backend.store, "unknown")
    )


async def _runs(visit: Visit, template: str, indexes: list[str], **values: int) -> Response:
    after = visit.request.query_params.get("after")
    page = await read_page(visit.backend.store, indexes, after, newest_first=True)
    return await visit.page(template, runs=[run for _, run in page.rows], next=page.next, **values)
