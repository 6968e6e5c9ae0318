"""Reaching Redis: its primaries, shared pipelines and scripts."""
