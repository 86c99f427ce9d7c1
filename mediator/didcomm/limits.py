"""Bounds on what a peer may send, and on what is kept about peers. Each is set above real use."""

# A did:peer:4 that names a mediator's did:peer:2 in two services takes about 2,500 characters.
MAX_DID_LENGTH = 8192
MAX_FRAGMENT_LENGTH = 256
MAX_ENDPOINTS_PER_SERVICE = 16  # Later ones are ignored.
MAX_ID_LENGTH = 1024
MAX_RECIPIENTS = 32
MAX_ATTACHMENTS = 100
# Half of what serde_json, and so every wallet on didcomm-rust, can parse.
MAX_JSON_DEPTH = 64
# An attachment's JSON lies four levels down: message, attachments, attachment, data.
MAX_ATTACHED_JSON_DEPTH = MAX_JSON_DEPTH - 4
# anoncrypt(authcrypt(signed)), the deepest form among the specification's test vectors.
MAX_ENVELOPE_LAYERS = 3

DOCUMENT_CACHE_BYTES = 64 * 2**20
SENDER_CACHE_ENTRIES = 110_000  # A sender's key and the secret shared with it take about 600 bytes.

WEB_MAX_DOCUMENT_BYTES = 64 * 2**10
WEB_MAX_REDIRECTS = 3
WEB_MAX_CONCURRENT_FETCHES = 32
WEB_MAX_FETCHES_PER_ASKER = 8
WEB_TIMEOUT_SECONDS = 5.0
WEB_CACHE_BYTES = 8 * 2**20
WEB_CACHE_SECONDS = 300.0
WEB_FAILURE_CACHE_SECONDS = 10.0
