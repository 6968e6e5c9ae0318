"""The weather agent again, with its tool behind an MCP server."""

import sys
from dataclasses import replace

from ringi import McpServer, McpTool
from ringi.examples import weather

server = McpServer(
    name="weather",
    command=[sys.executable, "-m", "ringi.examples.weather.server"],
    tools=[McpTool("get_weather", effect="read")],
)

agent = replace(weather.agent, tools=[server])
