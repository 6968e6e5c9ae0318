"""`ringi demo`."""

import os
import sys
from typing import Annotated

import typer

from ringi.cli.importing import importing
from ringi.cli.options import AsJson, ModelName
from ringi.cli.output import err
from ringi.cli.trial import stock_desk_model, throwaway_stack

app = typer.Typer()


@app.command()
def demo(
    approve: Annotated[bool, typer.Option("--approve", help="Approve without asking.")] = False,
    model: ModelName = None,
    as_json: AsJson = False,
) -> None:
    """Run stock-desk on sample emails, with real Kafka and Redis on throwaway data."""
    err.print("Starting Kafka and Redis on throwaway data…")
    with throwaway_stack() as starting, stock_desk_model(model) as model_env:
        with importing():
            from ringi.cli.running import run
            from ringi.cli.tour import tour
            from ringi.serving import preload

            preload(model_env["RINGI_MODEL"])
        stack = starting.result()
        os.environ["STOCK_DESK_DB"] = str(stack.directory / "stock-desk.sqlite3")
        run(tour(stack.env | model_env, ask=not approve and sys.stdin.isatty(), as_json=as_json))
