"""Output for people and for programs. Users' text is only ever printed as text."""

import re
import sys
from collections.abc import Sequence
from typing import Annotated

import msgspec
import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

MAX_TABLE = 200

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, one value a line.")]

out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)

# Escape sequences can rewrite the screen, and direction overrides can make 01 read as 10.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def plain(text: object) -> str:
    """Text that a terminal will show and not obey."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], str(text).replace("\r\n", "\n"))


def say(text: str) -> None:
    """A sentence, left for the terminal to wrap, so that a command in it can be copied."""
    out.print(plain(text), soft_wrap=True)


def print_json(value: object) -> None:
    sys.stdout.flush()
    sys.stdout.buffer.write(msgspec.json.encode(value) + b"\n")
    sys.stdout.buffer.flush()


def table(*columns: str, title: str | None = None) -> Table:
    """A table whose cells fold, so that an id is never cut short."""
    grid = Table(title=title, title_justify="left", box=None, pad_edge=False, header_style="bold")
    for column in columns:
        grid.add_column(column, overflow="fold")
    return grid


def print_rows(columns: Sequence[str], rows: Sequence[Sequence[str | Text]], limit: int) -> None:
    """A listing whose first column is an id, and whose cells are already `plain`."""
    # Laying out a table costs a millisecond a row, and nobody reads a long one without grep.
    if len(rows) > MAX_TABLE:
        for row in (columns, *rows):
            sys.stdout.write("  ".join(map(str, row)).replace("\n", " ") + "\n")
    else:
        grid = table(*columns)
        grid.columns[0].no_wrap = True
        for row in rows:
            grid.add_row(*row)
        out.print(grid)
    if len(rows) == limit:
        out.print(f"These are the latest {limit}. --limit shows more.", style="dim")
