"""The nats-server that a mediator runs for itself."""
