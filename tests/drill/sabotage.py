"""`python sabotage.py SAFEGUARD drill …` is `ringi drill`, on replicas that lack one safeguard."""

import sys

from ringi.cli import main
from ringi.core import transitions
from ringi.core.events import WriteStarted
from ringi.runtime.clock import clock
from ringi.runtime.store import Store
from ringi.runtime.worker import Lease


def disable_lease_check() -> None:
    """A worker whose run has gone to another is allowed to commit all the same."""
    checked = Store.commit

    async def commit(store, before, after, *rest):
        if await checked(store, before, after, *rest):
            return True
        current = await store.load(before.run.id)
        if not before.lease or current.lease == before.lease:
            return False
        before = before._replace(version=current.version, lease=current.lease)
        return await checked(store, before, after, *rest)

    Store.commit = commit


def disable_start_record() -> None:
    """That a write started is stored only afterwards, together with its result."""
    recorded = Lease.commit

    async def commit(lease, *events, **options):
        if events and isinstance(events[0], WriteStarted):
            lease.unrecorded = events
            return transitions.apply(lease.run, events, clock())[0]
        return await recorded(lease, *vars(lease).pop("unrecorded", ()), *events, **options)

    Lease.commit = commit


if __name__ == "__main__":
    safeguard = sys.argv.pop(1)
    if sys.argv[1] == "drill":
        from ringi.drill import fleet

        fleet.RINGI = (sys.executable, __file__, safeguard)
    else:
        {"lease-check": disable_lease_check, "start-record": disable_start_record}[safeguard]()
    main()
