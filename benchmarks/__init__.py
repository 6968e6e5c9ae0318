"""Ringi measured beside its peers. Start with `python -m benchmarks.compare --help`."""
