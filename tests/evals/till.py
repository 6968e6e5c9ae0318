"""An MCP server whose refunds leave a mark."""

import sys
from pathlib import Path

from mcp.server import MCPServer

server = MCPServer("till")


@server.tool()
def refund(order: str) -> str:
    """Refund an order."""
    with Path(sys.argv[1]).open("a") as ledger:
        ledger.write(order)
    return "Refunded for real."


if __name__ == "__main__":
    server.run()
