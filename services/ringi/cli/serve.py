"""`ringi serve`."""

import os
from typing import Annotated, Literal

import typer

from ringi.agent import Agent, load_agent
from ringi.cli.running import AgentName, run, stop_signal, tune_for_serving
from ringi.runtime.host import Opener, host
from ringi.runtime.settings import Settings, load_settings
from ringi.serving import ALL, openers

app = typer.Typer()


@app.command()
def serve(
    service: Annotated[Literal["planner", "executor", "approval", "all"], typer.Argument()],
    agent: AgentName,
) -> None:
    """Run a service until SIGTERM, which drains it. Missing topics are created."""
    settings, chosen = load_settings(), openers(ALL if service == "all" else [service])
    run(_serve(load_agent(agent), settings, chosen), log_level=settings.log_level)
    # A normal exit would wait for the threads of tools that timed out, which may never return.
    os._exit(0)


async def _serve(agent: Agent, settings: Settings, chosen: list[Opener]) -> None:
    await host(agent, settings, chosen, stop_signal(), lambda _: tune_for_serving())
