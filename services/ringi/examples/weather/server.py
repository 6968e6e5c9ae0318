"""The same `get_weather`, as an MCP server on stdio."""

from mcp.server.mcpserver import MCPServer

from ringi.examples.weather import get_weather

if __name__ == "__main__":
    server = MCPServer("weather", log_level="WARNING")
    server.add_tool(get_weather.function)
    server.run()
