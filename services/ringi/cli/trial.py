"""What the commands that try an agent on this machine share: a stack, and a model to talk to."""

import os
import signal
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from ringi.cli.output import err
from ringi.local.stack import Stack


def isolate_from_deployments() -> None:
    """Forget any real deployment that this shell is set up for, and unwind on SIGTERM too."""
    deployment = ("RINGI_KAFKA", "RINGI_REDIS", "RINGI_DECISION_", "RINGI_SHADOW_", "RINGI_INBOX_")
    for name in [name for name in os.environ if name.startswith(deployment)]:
        del os.environ[name]
    signal.signal(signal.SIGTERM, signal.default_int_handler)


@contextmanager
def throwaway_stack() -> Iterator[Future[Stack]]:
    """Kafka and Redis on data that is deleted afterwards.

    They start in the background, since the services take as long to import.
    """
    isolate_from_deployments()
    with ExitStack() as cleanup, ThreadPoolExecutor() as pool:
        stack = Stack(Path(cleanup.enter_context(TemporaryDirectory(prefix="ringi-"))))

        def start() -> Stack:
            cleanup.enter_context(stack)
            cleanup.callback(stack.kill)  # A clean shutdown takes seconds, for data nobody wants.
            return stack

        yield pool.submit(start)


@contextmanager
def stand_in_model() -> Iterator[dict[str, str]]:
    """The settings for stock-desk's stand-in, which serves while the block lasts."""
    from ringi.examples.stock_desk.stand_in import MODEL, stand_in
    from ringi.testing import ScriptedModel

    with ScriptedModel(stand_in, record=False) as model:
        yield model.env(MODEL)


@contextmanager
def stock_desk_model(name: str | None) -> Iterator[dict[str, str]]:
    """The settings for the named model, or else for the stand-in."""
    if name:
        yield {"RINGI_MODEL": name}
        return
    err.print(
        "The model here is a rule-based stand-in on loopback, not an LLM. Everything else is real. "
        "For a real model, pass --model anthropic:claude-sonnet-5-6.",
        style="yellow",
    )
    with stand_in_model() as env:
        yield env
