"""How people and programs find the mediator, and how a load balancer checks it."""

import time
from collections.abc import Callable
from typing import Any

import segno
from jinja2 import Environment, PackageLoader
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, PlainTextResponse, Response
from starlette.routing import Route
from yarl import URL

from mediator.protocols import invitations
from mediator.protocols.request import Services

_READINESS_SECONDS = 0.25
_PAGE_HEADERS = {"content-security-policy": "default-src 'none'; style-src 'unsafe-inline'", "vary": "accept"}


def describe(services: Services) -> dict[str, Any]:
    settings, identities = services.settings, services.identities
    invitation_id = invitations.public_invitation_id(services.store.mailboxes.keys)
    limits = (
        "envelope_max_bytes",
        "retention_days",
        "mailbox_max_messages",
        "mailbox_max_bytes",
        "account_max_dids",
    )
    return {
        "did": identities.main.did,
        "nist_did": identities.nist.did,
        "web_did": identities.web.did,
        "invitation_url": invitations.invitation_url(
            identities.public_url, identities.main.did, invitation_id
        ),
        "registration": settings.registration,
        "limits": {name: getattr(settings, name) for name in limits},
    }


def discovery_app(services: Services, stopping: Callable[[], bool]) -> Starlette:
    identities, about = services.identities, describe(services)
    invitation = invitations.invitation(
        about["did"], invitations.public_invitation_id(services.store.mailboxes.keys)
    )
    qr = segno.make(about["invitation_url"], error="l").svg_inline(
        omitsize=True, light="#fff", title="Invitation"
    )
    templates = Environment(loader=PackageLoader("mediator.edge"), autoescape=True)
    page = templates.get_template("invitation.html").render(qr=qr, **about)
    checked_at, ready = float("-inf"), False

    async def home(request: Request) -> Response:
        if "text/html" in request.headers.get("accept", ""):
            return HTMLResponse(page, headers=_PAGE_HEADERS)
        return JSONResponse(about, headers={"vary": "accept"})

    async def readyz(_: Request) -> Response:
        nonlocal checked_at, ready
        # Anyone may ask, so the answer is kept for a moment.
        if not ready or time.monotonic() - checked_at > _READINESS_SECONDS:
            checked_at = time.monotonic()
            ready = await services.store.ready()
        if stopping():
            return PlainTextResponse("stopping\n", 503)
        return (
            PlainTextResponse("ready\n") if ready else PlainTextResponse("the store cannot be reached\n", 503)
        )

    def fixed(response: Callable[[], Response]) -> Any:
        async def endpoint(_: Request) -> Response:
            return response()

        return endpoint

    endpoints = {
        "/": home,
        "/did": fixed(lambda: PlainTextResponse(about["did"])),
        "/invitation": fixed(lambda: JSONResponse(invitation)),
        "/.well-known/did.json": fixed(lambda: JSONResponse(identities.web_document)),
        "/did.json": fixed(lambda: JSONResponse(identities.web_document)),
        "/healthz": fixed(lambda: PlainTextResponse("ok\n")),
        "/readyz": readyz,
    }
    # A proxy may or may not strip the path of PUBLIC_URL.
    prefixes = {"", URL(identities.public_url).path.rstrip("/")}
    routes = [Route(prefix + path, endpoint) for prefix in prefixes for path, endpoint in endpoints.items()]
    routes += [Route(prefix, home) for prefix in prefixes if prefix]
    cors = Middleware(CORSMiddleware, allow_origins=["*"], allow_methods=["GET", "POST"], allow_headers=["*"])
    return Starlette(routes=routes, middleware=[cors])
