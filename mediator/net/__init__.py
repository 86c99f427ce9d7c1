"""Dialling out: the guarded HTTP client, addresses, and when to try again."""
