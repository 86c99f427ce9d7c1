"""The index: a SQLite database of what the streams hold, which can be rebuilt from them at any time."""
