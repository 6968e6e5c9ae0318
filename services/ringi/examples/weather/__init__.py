"""The smallest agent. Its weather is made up: put a call to a real service in `get_weather`."""

from ringi import Agent, tool


@tool(effect="read")
def get_weather(location: str) -> dict[str, object]:
    """Get today's weather in a city.

    Args:
        location: Such as Tokyo.
    """
    return {"location": location, "sky": "sunny", "celsius": 22, "source": "made-up sample data"}


agent = Agent(
    name="weather",
    model="openai:gpt-6.2-sol",
    instructions="Answer questions about the weather with get_weather, briefly and in the "
    "language of the question. Say where the data comes from.",
    tools=[get_weather],
)
