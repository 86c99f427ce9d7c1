"""Every refusal, with its problem code, its HTTP status and its label in metrics."""

import math


class Problem(Exception):
    def __init__(
        self, reason: str, status: int, code: str, comment: str, retry_after: float | None = None
    ) -> None:
        super().__init__(reason)
        self.reason = reason
        self.status = status
        self.code = code
        self.comment = comment
        self.retry_after = None if retry_after is None else math.ceil(retry_after)


def malformed(comment: str, code: str = "e.p.msg") -> Problem:
    return Problem("malformed", 400, code, comment)


def unsupported() -> Problem:
    return Problem(
        "unsupported",
        400,
        "e.p.msg.unsupported",
        "This message type is not supported. Try Discover Features.",
    )


def unauthenticated() -> Problem:
    return Problem("unauthenticated", 403, "e.p.trust", "This message must be sent with authcrypt.")


def forgeable(act: str) -> Problem:
    comment = (
        f"A request in the older form of authcrypt, without apu and apv, cannot {act}, "
        "because a contact of its sender could have forged it."
    )
    return Problem("unauthenticated", 403, "e.p.trust", comment)


def not_enrolled() -> Problem:
    return Problem(
        "not_enrolled",
        403,
        "e.p.req.not_enroll",
        "This DID has no account, or the operator has removed it. Send a mediate-request first.",
    )


def blocked() -> Problem:
    return Problem("blocked", 403, "e.p.req.blocked", "The operator has blocked this account.")


def unknown_recipient() -> Problem:
    return Problem("unknown_recipient", 404, "e.p.req.not_enroll", "The recipient is not registered here.")


def already_expired() -> Problem:
    return Problem("already_expired", 400, "e.p.req.time", "The message's expires_time has passed.")


def replayed() -> Problem:
    return Problem(
        "replayed",
        409,
        "e.p.crypto.message.dejavu",
        "This request has been received before. Send a new message.",
    )


def rotation_refused() -> Problem:
    return Problem("rotation", 409, "e.p.did", "The new DID has, or has had, an account of its own.")


def live_unsupported() -> Problem:
    return Problem(
        "unsupported", 400, "e.m.live-mode-not-supported", "Connection does not support Live Delivery"
    )


def too_large(limit: int) -> Problem:
    return Problem(
        "too_large",
        413,
        "e.p.me.res.storage.message_too_big",
        f"The limit is {limit} bytes. Send a reference, and move the bulk out of band.",
    )


def reply_too_large() -> Problem:
    return Problem(
        "reply_too_large",
        413,
        "e.p.me.res.net",
        "The reply is larger than this transport carries. Ask over HTTP.",
    )


def mailbox_full() -> Problem:
    return Problem(
        "mailbox_full", 429, "e.p.me.res.storage.mailbox_full", "The recipient's mailbox is full.", 60
    )


def store_full() -> Problem:
    return Problem(
        "store_full", 503, "e.p.me.res.storage.full", "The mediator's store has no room for this.", 60
    )


def part_taken(store: str) -> Problem:
    comment = f"The mediator's {store} is filling, and this network address has taken its part of it."
    return Problem("store_full", 429, "e.p.me.res.storage.full.address", comment, 60)


def rate_limited(wait: float) -> Problem:
    return Problem("rate_limited", 429, "e.p.me.res.rate_limit", "Too many requests.", wait)


def too_many_failures(wait: float) -> Problem:
    comment = "Too many envelopes from this address could not be used."
    return Problem("rate_limited", 429, "e.p.me.res.rate_limit", comment, wait)


def busy() -> Problem:
    return Problem("busy", 503, "e.p.me.res.compute", "The mediator is at its limit of requests.", 1)


def unavailable(comment: str = "The mediator's store cannot be reached. A retry is safe.") -> Problem:
    return Problem("unavailable", 503, "e.p.me.res.net", comment, 2)


def internal() -> Problem:
    return Problem("internal", 500, "e.p.me", "The mediator failed. Its log tells where.")
