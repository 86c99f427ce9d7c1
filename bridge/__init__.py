"""Mailboxes on NATS JetStream. Stores opaque bytes, and knows nothing of DIDComm or HTTP."""
