"""The time, as runs record it."""

import time

DAY = 86400


def clock() -> float:
    """Seconds since the epoch, to the millisecond."""
    return time.time_ns() // 1_000_000 / 1000
