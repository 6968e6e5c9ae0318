"""Arguments and options that several commands take."""

import getpass
import re
from datetime import datetime
from typing import Annotated

import typer

from ringi.errors import RingiError
from ringi.runtime.clock import DAY, clock

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, one value a line.")]

AgentName = Annotated[
    str, typer.Argument(metavar="MODULE:AGENT", help="The agent, such as agent:agent.")
]
Who = Annotated[
    str,
    typer.Option(
        "--by", envvar="RINGI_USER", default_factory=getpass.getuser, help="Who is doing this."
    ),
]
Note = Annotated[str | None, typer.Option(help="Why. It is recorded with your name.")]


ModelName = Annotated[
    str | None, typer.Option("--model", help="A real model, such as anthropic:claude-sonnet-5-6.")
]


Limit = Annotated[int, typer.Option(min=0, help="0 for all.")]

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": DAY}
_TIME_HELP = "An ISO date or time (local unless it says), or how long ago: 30m, 2h, 7d."


def _moment(text: str) -> float:
    if ago := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd])", text):
        return clock() - float(ago[1]) * _UNITS[ago[2]]
    try:
        return datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError):
        raise typer.BadParameter(f"{text!r} is not a time. {_TIME_HELP}") from None


Moment = Annotated[float | None, typer.Option(parser=_moment, metavar="TIME", help=_TIME_HELP)]


def check_period(since: float | None, until: float | None) -> None:
    if since is not None and until is not None and since >= until:
        raise RingiError("--since must be earlier than --until.")
