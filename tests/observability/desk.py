"""An agent whose tools make spans, warnings and errors, as real tools and their libraries do."""

import asyncio
import gc
import logging
import sys
from datetime import timedelta

from opentelemetry import trace
from pydantic import TypeAdapter

from ringi import Agent, Approval, tool
from ringi.examples.weather.over_mcp import server

DESK = "tests.observability.desk:agent"
WITH_MCP = "tests.observability.desk:with_mcp"

tracer = trace.get_tracer("shop")


@tool(effect="read")
def lookup(item: str) -> str:
    """Look up stock."""
    with tracer.start_as_current_span("SELECT stock"):
        return f"12 of {item}"


@tool
async def order(item: str) -> str:
    """Order more."""
    return f"Ordered {item}"


@tool(approval=Approval(expires=timedelta(seconds=0.1)))
async def hurry(item: str) -> str:
    """Order more, if someone agrees at once."""
    return f"Ordered {item}"


@tool(approval="never")
async def refund(item: str) -> str:
    """Fail in every way that quotes the argument."""

    async def fail() -> None:
        raise ValueError(item)

    TypeAdapter(int).dump_python(item)
    await asyncio.wait([asyncio.create_task(fail())])
    gc.collect()
    logging.getLogger("shop").warning("refunds are %s", "slow")
    with tracer.start_as_current_span("POST /refunds"):
        await fail()
    return "Refunded"


@tool(effect="read")
def imported(prefix: str) -> list[str]:
    """List the modules that this process has imported."""
    return [name for name in list(sys.modules) if name.startswith(prefix)]


about = {"name": "desk", "model": "anthropic:claude-sonnet-5-6", "instructions": "Answer."}
agent = Agent(tools=[lookup, order, hurry, refund, imported], **about)
with_mcp = Agent(tools=[*agent.tools, server], **about)
