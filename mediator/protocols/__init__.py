"""One module per DIDComm protocol. A handler takes a request and returns its reply."""
