"""Finding an agent by the name that a command is given."""

import sys
from importlib import import_module
from pathlib import Path

from ringi.agent import Agent
from ringi.errors import RingiError


def module_in(target: str) -> str:
    """People also write it as a path: `./desks/stock.py:agent`."""
    return target.partition(":")[0].removesuffix(".py").replace("/", ".").lstrip(".") or "agent"


def load_agent(target: str) -> Agent:
    """The agent at `module:name`, looking in the current folder first."""
    module, name = module_in(target), target.partition(":")[2] or "agent"
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.insert(0, here)
    try:
        agent = getattr(import_module(module), name, None)
    except ModuleNotFoundError as error:
        raise RingiError(
            f"Cannot import {target!r}: there is no module {error.name!r}. Name the agent as "
            "module:name, and run this in its folder with its dependencies installed."
        ) from None
    if not isinstance(agent, Agent):
        raise RingiError(f"The module {module!r} has no Agent called {name!r}.")
    return agent
