"""What an operator does to a deployment. The commands in `ringi.cli` only print it."""
