"""Which settings a search tries, and which of them go on. Nothing here trains."""
