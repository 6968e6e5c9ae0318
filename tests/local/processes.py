"""Watching processes that are not our own children."""

import time
from contextlib import suppress

import psutil


def wait_until_gone(*pids: int) -> None:
    deadline = time.monotonic() + 60
    for pid in pids:
        # In a container there may be nobody to reap an orphan, so a zombie counts as gone.
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            while process.status() != psutil.STATUS_ZOMBIE:
                if time.monotonic() > deadline:
                    process.kill()
                    raise AssertionError(f"Process {pid} outlived its parent")
                time.sleep(0.02)
