"""Run state, transitions and messages. Nothing here does I/O or reads a clock."""
