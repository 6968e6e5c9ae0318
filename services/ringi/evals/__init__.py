"""Scoring an agent on cases, through the real services and with nothing real behind its tools."""
