"""What the commands that try an agent on this machine share: a stack, and a model to talk to."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from ringi.cli.output import err

ModelName = Annotated[
    str | None, typer.Option("--model", help="A real model, such as anthropic:claude-sonnet-5-6.")
]


def isolate_from_deployments() -> None:
    """Forget any real deployment that this shell is set up for, and unwind on SIGTERM too."""
    deployment = ("RINGI_KAFKA", "RINGI_REDIS", "RINGI_DECISION_", "RINGI_SHADOW_", "RINGI_INBOX_")
    for name in [name for name in os.environ if name.startswith(deployment)]:
        del os.environ[name]
    signal.signal(signal.SIGTERM, signal.default_int_handler)


@contextmanager
def stock_desk_model(name: str | None) -> Iterator[dict[str, str]]:
    """The settings for the named model, or else for the stand-in."""
    if name:
        yield {"RINGI_MODEL": name}
        return
    from ringi.examples.stock_desk.stand_in import MODEL, stand_in
    from ringi.testing import ScriptedModel

    err.print(
        "The model here is a rule-based stand-in on loopback, not an LLM. Everything else is real. "
        "For a real model, pass --model anthropic:claude-sonnet-5-6.",
        style="yellow",
    )
    with ScriptedModel(stand_in, record=False) as model:
        yield model.env(MODEL)
