"""The transports: HTTP, WebSocket and NATS."""
