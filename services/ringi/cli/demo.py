"""`ringi demo`."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from ringi.cli.output import AsJson, err
from ringi.cli.trial import ModelName, isolate_from_deployments, stock_desk_model
from ringi.local.stack import Stack

app = typer.Typer()


@app.command()
def demo(
    approve: Annotated[bool, typer.Option("--approve", help="Approve without asking.")] = False,
    model: ModelName = None,
    as_json: AsJson = False,
) -> None:
    """Run stock-desk on sample emails, with real Kafka and Redis on throwaway data."""
    isolate_from_deployments()
    with ExitStack() as cleanup, ThreadPoolExecutor() as pool:
        folder = Path(cleanup.enter_context(TemporaryDirectory(prefix="ringi-demo-")))
        os.environ["STOCK_DESK_DB"] = str(folder / "stock-desk.sqlite3")
        err.print("Starting Kafka and Redis on throwaway data…")
        # The libraries take as long to import as Kafka does to start, so they do it together.
        starting = pool.submit(cleanup.enter_context, Stack(folder))
        from ringi.cli.running import run
        from ringi.cli.tour import tour

        import_module("openai" if model and model.startswith("openai") else "anthropic")
        with stock_desk_model(model) as model_env:
            ask = not approve and sys.stdin.isatty()
            stack = starting.result()
            cleanup.callback(stack.kafka.kill)  # Its data is about to be deleted.
            run(tour(stack.env | model_env, ask=ask, as_json=as_json))
