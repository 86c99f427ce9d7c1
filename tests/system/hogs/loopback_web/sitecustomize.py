"""Lets a node fetch did:web documents from a test's own server, and from nowhere else."""

from mediator.net import addresses

addresses.is_public = lambda address: address == "127.0.0.1"
