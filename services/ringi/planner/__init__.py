"""Takes emails in, runs model turns and checks the final answer. It alone holds model keys."""
