"""Traces, metrics and logs. They carry delivery metadata, never content."""
