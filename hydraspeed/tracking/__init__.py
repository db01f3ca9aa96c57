"""One stream of records, to JSON Lines files, the terminal and W&B."""
