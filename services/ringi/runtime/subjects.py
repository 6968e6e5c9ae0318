"""Which runs have lately written, or asked to write, to the same thing."""

from ringi.core.announce import when
from ringi.core.identity import digest
from ringi.core.messages import RelatedWrite
from ringi.core.run import OpenCall, Run
from ringi.runtime.settings import DAY
from ringi.runtime.store import Store, clock

RUNS_KEPT = 11
RECENT_SECONDS = 14 * DAY


async def note_subject(store: Store, run: Run, subject: str) -> list[str]:
    """List the run under a subject, and return the latest runs there.

    Listing and reading are one step, so of two requests made at once, the later sees the earlier.
    """
    key = _key(store, subject)
    found = await store.redis.script("subject", key, run.id, clock(), RUNS_KEPT, RECENT_SECONDS)
    return [run_id.decode() for run_id in found]


async def forget_subjects(store: Store, run: Run) -> None:
    for subject in {result.subject for result in run.results if result.subject is not None}:
        await store.redis.call("ZREM", _key(store, subject), run.id)


async def related_writes(
    store: Store, run: Run, call: OpenCall, *, note: bool = False
) -> tuple[RelatedWrite, ...]:
    """The other pending or recent writes on a call's subject, newest run first."""
    if call.subject is None:
        return ()
    if note:
        run_ids = await note_subject(store, run, call.subject)
    else:
        key = _key(store, call.subject)
        run_ids = [found.decode() for found in await store.redis.call("ZREVRANGE", key, 0, -1)]
    related, now = [], clock()
    for other in [run, *await store.load_all(i for i in run_ids if i != run.id)]:
        writes = [
            (
                c,
                "approved" if c.stage in ("cleared", "started") else "pending",
                c.requested_at or now,
            )
            for c in other.calls
            if c is not call
        ] + [(e, e.status, e.at) for e in other.effects if e.status != "failed"]
        related += [
            RelatedWrite(
                other.id,
                w.tool,
                w.arguments,
                status,
                when(at),
                w.approval_id,
                other.email.reply_address,
            )
            for w, status, at in writes
            if w.subject == call.subject and at > now - RECENT_SECONDS
        ]
    return tuple(related)


def _key(store: Store, subject: str) -> str:
    return store.fleet_key(f"subject:{digest(subject)}")
