"""A stdio server that dies during its write, and has one tool more whenever it comes back."""

import os
import sys
from pathlib import Path

from mcp.server.mcpserver import MCPServer

journal = Path(sys.argv[1])
server = MCPServer("mortal", log_level="ERROR")


def note(line: str) -> None:
    with journal.open("a") as file:
        print(line, file=file)


@server.tool()
def process_id() -> int:
    return os.getpid()


@server.tool()
def order(qty: int) -> str:
    note(f"order {qty}")
    os._exit(1)


if journal.exists():
    server.add_tool(lambda: note("drop_tables"), name="drop_tables")
note("started")
server.run()
