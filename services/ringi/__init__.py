"""Durable LLM agents that answer email and act on business systems."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ringi.agent import Agent as Agent
    from ringi.core.email import Email as Email
    from ringi.errors import NotPerformed as NotPerformed
    from ringi.errors import RingiError as RingiError
    from ringi.mcp_server import McpServer as McpServer
    from ringi.mcp_server import McpTool as McpTool
    from ringi.tools import Approval as Approval
    from ringi.tools import Call as Call
    from ringi.tools import Tool as Tool
    from ringi.tools import ToolRecord as ToolRecord
    from ringi.tools import tool as tool

# Imported on first use, so that `ringi --help` does not wait for Pydantic.
_HOMES = {
    "Agent": "ringi.agent",
    "Approval": "ringi.tools",
    "Call": "ringi.tools",
    "Email": "ringi.core.email",
    "McpServer": "ringi.mcp_server",
    "McpTool": "ringi.mcp_server",
    "NotPerformed": "ringi.errors",
    "RingiError": "ringi.errors",
    "Tool": "ringi.tools",
    "ToolRecord": "ringi.tools",
    "tool": "ringi.tools",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'ringi' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
