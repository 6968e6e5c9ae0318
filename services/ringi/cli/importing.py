"""Importing large libraries quickly. This module itself imports almost nothing."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing() -> Iterator[None]:
    """Modules never become garbage. Looking for it, now and at exit, is a fifth of a command."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
