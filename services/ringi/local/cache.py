"""The user's cache of downloaded programs. An entry is either whole or absent."""

import fcntl
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ringi.errors import RingiError


def cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve() / "ringi"


def cached(name: str, build: Callable[[Path], None]) -> Path:
    """The directory `name` in the cache, which `build` fills if no run has finished doing so."""
    entry = cache_directory() / name
    # A marker and not a rename, because conda packages and class archives record their own path.
    complete = entry / ".complete"
    if complete.exists():
        return entry
    entry.parent.mkdir(parents=True, exist_ok=True)
    with (entry.parent / f"{name}.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            report(f"Waiting for another process to finish {entry}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not complete.exists():
            shutil.rmtree(entry, ignore_errors=True)
            entry.mkdir()
            build(entry)
            complete.touch()
    return entry


def report(progress: str) -> None:
    """Show progress on standard error, since programs read our standard output."""
    sys.stderr.write(f"{progress}\n")


@contextmanager
def local_extra(purpose: str) -> Iterator[None]:
    """Wraps an import that only the `local` extra provides."""
    try:
        yield
    except ImportError as error:
        raise RingiError(
            f"Cannot {purpose}: {error.name} is not installed. Install Ringi with its `local` "
            "extra: pip install 'ringi[local]', or pip install '.[local]' in a checkout."
        ) from error
