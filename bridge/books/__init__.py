"""The bookkeeper: one node at a time derives the event log, expires mail and keeps the index."""
