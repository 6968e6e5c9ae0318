"""Reading across many runs, for people and for gauges."""
