"""The `ringi` command. A command's module is imported only when that command runs."""

import sys
from importlib import import_module

from ringi.errors import RingiError

# Section → command → (module, summary). `ringi --help` is printed from this table alone.
COMMANDS = {
    "Try and develop": {
        "inspect": ("inspect", "Show what an agent would see of an email."),
    },
}


def main() -> None:
    modules = {name: entry[0] for group in COMMANDS.values() for name, entry in group.items()}
    name, *arguments = sys.argv[1:] or ["--help"]
    if name in ("-h", "--help"):
        sys.stdout.write(_overview())
    elif name == "--version":
        sys.stdout.write(f"ringi {import_module('importlib.metadata').version('ringi')}\n")
    elif name in modules:
        _run(modules[name], name, arguments)
    else:
        sys.stderr.write(f"Error: there is no command {name!r}. `ringi --help` lists them.\n")
        sys.exit(2)


def _run(module: str, name: str, arguments: list[str]) -> None:
    from typer.main import get_group

    app = import_module(f"ringi.cli.{module}").app
    try:
        get_group(app).commands[name].main(arguments, prog_name=f"ringi {name}")
    except RingiError as error:
        from ringi.cli.output import plain

        sys.stderr.write(f"Error: {plain(error)}\n")
        sys.exit(1)


def _overview() -> str:
    lines = ["Usage: ringi COMMAND [OPTIONS]", "", "Agents that answer email, with people approving."]
    for section, commands in COMMANDS.items():
        lines += ["", f"{section}:"]
        lines += [f"  {name:<14}{summary}" for name, (_, summary) in commands.items()]
    return "\n".join([*lines, "", "`ringi COMMAND --help` shows a command's options.", ""])
