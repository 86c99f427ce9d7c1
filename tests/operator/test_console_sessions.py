"""The console's sessions and forms, without a browser."""

import re
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote, urlencode

import pytest
from starlette.requests import Request
from starlette.responses import Response

from bridge.accounts.operator_tokens import OperatorTokens
from mediator.operator.access import Access
from mediator.operator.sessions import SESSION_SECONDS, Sessions
from support.operator_tools import send


def test_a_stranger_sees_only_the_sign_in_page(operator):
    cookie = operator.session()[0]["Cookie"]
    name, _, value = cookie.partition("=")
    for forged in (
        "",
        f"{name}=9{value}",
        f"{name}={value[:-33]}9{value[-33:]}",
        f"{name}={operator.token}",
        f"{name}=é..",
    ):
        for path in ("/", "/mailboxes", "/log", "/tokens", f"/mailboxes/{'0' * 16}/purge"):
            # A page that reaches this port by DNS rebinding comes under its own name, without the cookie.
            reply = send(operator.node, "GET", path, headers={"Cookie": forged, "Host": "rebound.example"})
            assert (reply.status, reply.text) == (303, "")
            assert reply.headers["Location"].startswith("/sign-in")


def test_the_cookie_and_the_headers(operator):
    cookie = operator.sign_in().headers["Set-Cookie"]
    assert "HttpOnly" in cookie and "SameSite=strict" in cookie
    assert "Secure" not in cookie and operator.token not in cookie
    assert "Secure" in operator.sign_in(Origin="https://ops.example").headers["Set-Cookie"]
    for path in ("/sign-in", "/missing", "/api/v1/overview"):
        headers = send(operator.node, "GET", path).headers
        assert headers["Content-Security-Policy"].startswith("default-src 'none'")
        assert (headers["Cache-Control"], headers["X-Content-Type-Options"]) == ("no-store", "nosniff")


@pytest.mark.parametrize("then", ["//away.example", "/\\away.example", "https://away.example", "/\t/away"])
def test_signing_in_leads_to_no_other_site(operator, then):
    assert operator.sign_in(f"/sign-in?then={quote(then)}").headers["Location"] == "/"


def test_a_form_needs_its_own_sessions_token_and_origin(operator):
    agent, mailbox = operator.enrol(1)
    (headers, csrf), (_, anothers) = operator.session(), operator.session()

    def remove(token, **more):
        form = urlencode({"csrf": token})
        return send(operator.node, "POST", f"/mailboxes/{mailbox}/remove", form, headers | more).status

    assert [remove(""), remove(anothers), remove("é")] == [403] * 3
    assert remove(csrf, **{"Sec-Fetch-Site": "same-site"}) == 403
    assert operator.sign_in(**{"Sec-Fetch-Site": "cross-site"}).status == 403
    assert send(operator.node, "GET", f"/mailboxes/{mailbox}/remove", headers=headers).status == 200
    assert agent.count() == 1
    assert remove(csrf) == 303
    assert operator.lookup(agent.did).status == 404


def test_an_action_after_the_session_has_ended_says_that_it_was_not_done(operator):
    agent, mailbox = operator.enrol(1)
    (headers, csrf), path = operator.session(), f"/mailboxes/{mailbox}/purge"
    form, referer = urlencode({"csrf": csrf}), {"Referer": operator.node.operator_url + path}
    send(operator.node, "POST", "/sign-out", form, headers)
    refused = send(operator.node, "POST", path, form, headers | referer)
    assert refused.headers["Location"] == f"/sign-in?{urlencode({'then': path})}"
    notice = {"Cookie": refused.headers["Set-Cookie"].partition(";")[0]}
    assert "nothing was done" in send(operator.node, "GET", refused.headers["Location"], headers=notice).text
    assert agent.count() == 1


def test_a_form_that_is_sent_twice_acts_once(operator):
    _, mailbox = operator.enrol(3)
    headers, csrf = operator.session()
    form = urlencode({"csrf": csrf, "once": "1"})

    def remove(_):
        reply = send(operator.node, "POST", f"/mailboxes/{mailbox}/remove", form, headers)
        cookies = {"Cookie": f"{headers['Cookie']}; {reply.headers['Set-Cookie'].partition(';')[0]}"}
        return send(operator.node, "GET", reply.headers["Location"], headers=cookies).text

    with ThreadPoolExecutor() as pool:
        assert all("purged 3 messages" in page for page in pool.map(remove, range(2)))
    assert len(operator.actions(mailbox=mailbox)) == 1


def test_addresses_forge_nothing_and_show_no_parser_text(operator):
    headers, _ = operator.session()
    for path in ("/", "/mailboxes", "/log", "/webhooks", "/tokens", "/mailboxes/unheard"):
        reply = send(operator.node, "GET", f"{path}?utm_source=x&done=remove&count=99", headers=headers)
        assert reply.status == 200 and "Removed" not in reply.text, path
    for path, status, said in (
        ("/mailboxes/xyz", 400, "16 hexadecimal digits"),
        ("/mailboxes?state=asleep", 400, "one of blocked"),
        ("/mailboxes?cursor=1", 400, "of the page before"),
        ("/messages/1", 400, "32 hexadecimal digits"),
        ("/log?before=-1", 400, "a whole number from 0"),
        ("/log?show=nothing", 400, "no such kind"),
        ("/webhooks?failed=maybe", 400, "true or false"),
        ("/mailboxes/unheard?days=0", 400, "a number from 1 to 3,650"),
        (f"/mailboxes/{'0' * 16}/burn", 404, "no such page"),
        ("/sign-out", 405, "no such page"),
    ):
        reply = send(operator.node, "GET", path, headers=headers)
        assert reply.status == status and said in reply.text, path
        assert not re.search(r"Expected|\$\.|regex|Object", reply.text), path


@pytest.mark.anyio
async def test_a_session_ends_with_time_or_with_the_token(operator, monkeypatch):
    async with operator.registry() as (records, keys):
        tokens, clock = OperatorTokens(records, keys), records.link.clock
        first, changed = (Access(f"the {which} token", tokens) for which in ("first", "second"))
        sessions, response = Sessions(first, tokens, keys, clock), Response()
        await sessions.begin(
            Request({"type": "http", "headers": []}), response, await first.by_name("operator")
        )
        cookie = response.headers["set-cookie"].partition(";")[0]
        request = Request({"type": "http", "headers": [(b"cookie", cookie.encode())]})
        assert await sessions.of(request)
        assert not await Sessions(changed, tokens, keys, clock).of(request)
        later = clock.now() + SESSION_SECONDS + 1
        monkeypatch.setattr(clock, "now", lambda: later)
        assert not await sessions.of(request)


@pytest.mark.anyio
async def test_a_sign_out_from_the_future_bars_no_new_session_and_revives_no_old_one(operator, monkeypatch):
    holder = operator.with_token("ahead", "read")

    def status(headers):
        return send(operator.node, "GET", "/find", headers=headers).status

    earlier = holder.session()[0]
    async with operator.registry() as (records, keys):
        tokens, clock = OperatorTokens(records, keys), records.link.clock
        access, response, ahead = Access(operator.token, tokens), Response(), clock.now() + 15 * 86_400
        monkeypatch.setattr(clock, "now", lambda: ahead)
        sessions = Sessions(access, tokens, keys, clock)
        await sessions.begin(
            Request({"type": "http", "headers": []}), response, await access.by_name("ahead")
        )
        await tokens.sign_out("ahead", "any", ahead, expired_before=ahead - SESSION_SECONDS)
    begun_ahead = {"Cookie": response.headers["set-cookie"].partition(";")[0]}
    new = {"Cookie": holder.sign_in().headers["Set-Cookie"].partition(";")[0]}
    assert [status(headers) for headers in (new, earlier, begun_ahead)] == [200, 303, 303]


@pytest.mark.anyio
async def test_sign_outs_are_bounded_and_none_is_forgotten(operator, monkeypatch):
    monkeypatch.setattr("bridge.accounts.operator_tokens.SIGN_OUTS_MAX", 2)
    async with operator.registry() as (records, keys):
        tokens = OperatorTokens(records, keys)
        for began in (20, 40, 30):
            await tokens.sign_out("busy", f"ended-{began}", began, expired_before=0)
        assert all([await tokens.signed_out("busy", f"ended-{began}", began) for began in (20, 30, 40)])
        assert await tokens.signed_out("busy", "the oldest that was open", 10)
        assert not await tokens.signed_out("busy", "a later one", 25)
        assert not await tokens.signed_out("quiet", "another token's", 10)
