"""`exec --autotuning`: our search, whose trials are short runs of the script."""
