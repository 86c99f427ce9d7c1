"""Copying a store's streams to another NATS system."""
