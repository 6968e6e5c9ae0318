"""MCP servers' tools as ordinary tools. Imported only for an agent that lists a server."""

import logging

# The SDK logs whole messages that it cannot parse, and those hold users' content.
logging.getLogger("mcp").setLevel(logging.CRITICAL)
