"""DIDComm over HTTP POST. It is the busiest path, so it does without ASGI."""

import logging

from mediator.edge.memory import Budget
from mediator.edge.post import Post
from mediator.protocols import problems
from mediator.protocols.dispatch import Dispatcher
from mediator.protocols.request import Response
from mediator.protocols.shares import SMALL_BYTES

log = logging.getLogger(__name__)


class Posts:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._limit = dispatcher.services.settings.envelope_max_bytes
        self._bodies = Budget(limited=dispatcher.shares.limited)

    async def answer(self, post: Post) -> None:
        try:
            await post.peer.share.timed(self._answer(post))
        except Exception:
            log.exception("a POST could not be answered")
        finally:
            if not post.response_complete:
                post.wire.close()

    async def _answer(self, post: Post) -> None:
        if not (post.more_body or post.disconnected or len(post.body) > SMALL_BYTES):
            response = await self._dispatcher.handle(bytes(post.body), post.peer)
            post.body.clear()
        elif answered := await self._answer_once_read(post):
            response = answered
        else:
            return
        if post.is_behind:
            await post.until_caught_up()
        if post.wire.is_closing():
            return
        post.respond(response)
        if response.after_written and await post.wire.flushed():
            await self._dispatcher.after_written(response)

    async def _answer_once_read(self, post: Post) -> Response | None:
        """For a body that is large, or has not all arrived. None if the client leaves first."""
        peer = post.peer
        for name, value in post.headers:
            if name == b"content-length" and int(value.lstrip(b"0") or 0) > self._limit:
                return self._dispatcher.too_large(peer.conduct)
        body = bytearray()
        size = 0
        try:
            while piece := await post.next_piece():
                fits = self._bodies.resize(peer.share, size, size := size + len(piece))
                if size > self._limit:
                    return self._dispatcher.too_large(peer.conduct)
                if not fits:
                    return self._dispatcher.refuse(problems.busy(), peer.conduct)
                body += piece
            if post.disconnected:
                return None
            envelope = bytes(body)
            body.clear()
            return await self._dispatcher.handle(envelope, peer)
        finally:
            self._bodies.resize(peer.share, size, 0)
