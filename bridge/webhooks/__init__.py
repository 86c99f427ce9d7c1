"""The durable queue of events that wait to be posted."""
