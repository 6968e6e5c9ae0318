"""Writing a report to files, in the format that each one's name asks for."""

import os
from collections.abc import Sequence
from pathlib import Path

from ringi.errors import RingiError
from ringi.evals.junit import to_junit
from ringi.evals.page import to_html
from ringi.evals.report import Report, to_json

_FORMATS = {".json": to_json, ".html": to_html, ".xml": to_junit}


def check_writable(paths: Sequence[Path]) -> None:
    """Called first, so that an hour of paid model calls never ends in a mistyped file name."""
    for path in paths:
        if path.suffix.lower() not in _FORMATS:
            raise RingiError(f"The report {path} must end in .json, .html or .xml (JUnit).")
        nearest = next(p for p in (path, *path.absolute().parents) if p.exists())
        if not os.access(nearest, os.W_OK) or nearest.is_dir() == (nearest == path):
            raise RingiError(f"Cannot write the report {path}. Choose another place for it.")


def save(report: Report, paths: Sequence[Path]) -> None:
    for path in paths:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(_FORMATS[path.suffix.lower()](report), "utf-8")
        except OSError as error:
            raise RingiError(f"Cannot write the report {path}: {error.strerror}.") from None
