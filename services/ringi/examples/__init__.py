"""Example agents, written only against the public API."""
