"""One page of an index. A page costs the same wherever it starts, however long the index is."""

from collections.abc import Sequence
from typing import NamedTuple

from starlette.exceptions import HTTPException

from ringi.core.identity import run_id_of
from ringi.core.run import Run
from ringi.runtime.indexes import members
from ringi.runtime.store import Store

PAGE = 50


class Page(NamedTuple):
    rows: list[tuple[str, Run]]
    """Members of the index, each with its run."""
    next: str | None


async def read_page(
    store: Store, indexes: Sequence[str], after: str | None, *, newest_first: bool = False
) -> Page:
    """`after` names the last row already seen, so rows that leave the index shift nothing."""
    far = float("inf")
    last = _place(after) if after else (far if newest_first else -far, "")
    since, until = (-far, last[0]) if newest_first else (last[0], far)
    limit = PAGE + 2
    while True:
        read = await members(
            store, indexes, limit, newest_first=newest_first, since=since, until=until
        )
        found = [place for place in read if (place < last if newest_first else place > last)]
        # Short only if many rows share the last one's time.
        if len(found) > PAGE or len(read) < limit:
            break
        limit *= 2
    shown = [member for _, member in found[:PAGE]]
    runs = {run.id: run for run in await store.load_all(set(map(run_id_of, shown)))}
    rows = [(member, runs[run_id_of(member)]) for member in shown if run_id_of(member) in runs]
    return Page(rows, "{}_{}".format(*found[PAGE - 1]) if len(found) > PAGE else None)


def no_such_page() -> HTTPException:
    return HTTPException(400, "This address does not name a page of the list.")


def _place(after: str) -> tuple[float, str]:
    score, _, member = after.partition("_")
    if not (score.isascii() and score.replace(".", "", 1).isdigit() and len(score) < 30):
        raise no_such_page()
    return float(score), member
