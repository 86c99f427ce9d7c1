"""DIDComm v2 envelopes, messages and DID methods. The only I/O is the did:web fetch."""
