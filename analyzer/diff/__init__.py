"""Says whether training got slower, where the time went, and what changed."""
