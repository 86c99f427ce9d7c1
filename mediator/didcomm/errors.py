"""The one exception that bad input ends in."""

BAD_CRYPTO = "e.p.trust.crypto"
BAD_DID = "e.p.did"
BAD_MESSAGE = "e.p.msg"


class EnvelopeError(Exception):
    """Input that cannot be used. The text never quotes that input, so it is safe to log and to send."""

    def __init__(self, reason: str, code: str = BAD_MESSAGE) -> None:
        super().__init__(reason)
        self.code = code


class ResolutionBusy(EnvelopeError):
    """A did:web could not be fetched just now. The same envelope may open later."""

    def __init__(self, reason: str, code: str = BAD_DID) -> None:
        super().__init__(reason, code)
