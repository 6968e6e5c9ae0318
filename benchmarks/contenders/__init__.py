"""One module for each contender. Its docstring says exactly how it is tuned."""
