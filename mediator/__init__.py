"""A DIDComm v2 mediator."""
