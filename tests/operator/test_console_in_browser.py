"""The console in headless Chromium."""

import re
import shutil
import signal
import subprocess
import sys
import time
from urllib.parse import quote

import pytest
from operator_tools import Operator, operated
from playwright.sync_api import expect, sync_playwright

from support.node import clean_environment
from support.waiting import eventually

pytestmark = pytest.mark.browser
expect.set_options(timeout=30_000)

SECTIONS = ("/", "/mailboxes", "/log", "/webhooks")


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "These tests need `chromium` on PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    """Fails the test on a script error or a breach of the content security policy."""
    with browser.new_context() as context:
        page, faults = context.new_page(), []
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        yield page
        assert not faults


@pytest.fixture(scope="module")
def operator(tmp_path_factory):
    with operated(tmp_path_factory.mktemp("console")) as operator:
        yield operator


def sign_in(page, operator, path="/"):
    page.goto(operator.node.operator_url + path)
    page.get_by_label("Operator token").fill(operator.token)
    page.get_by_role("button", name="Sign in").click()
    expect(page).to_have_url(operator.node.operator_url + path)


def test_from_an_empty_store_through_mail_to_an_outage(page, nats_server, start_mediator):
    node = start_mediator(NATS_URL=nats_server.url)
    operator = Operator(node).ready()
    page.goto(node.operator_url)
    page.get_by_label("Operator token").fill("a wrong token")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_have_text("That is not the operator's token.")
    sign_in(page, operator)
    for name, empty in (
        ("Mailboxes", "No mailboxes yet"),
        ("Log", "The log is empty"),
        ("Webhooks", "Webhooks are off"),
        ("Overview", "No wallet has enrolled yet"),
    ):
        page.get_by_role("link", name=name, exact=True).click()
        expect(page.locator("main")).to_contain_text(empty)
    expect(page.locator("body")).not_to_contain_text("Sample traffic")

    # It updates by itself, and leaves the keyboard where it was.
    page.get_by_role("link", name="6 h").focus()
    operator.enrol(3)
    expect(page.locator(".figure dd").first).to_have_text("3")
    expect(page.get_by_role("link", name="6 h")).to_be_focused()
    assert max(bar.bounding_box()["height"] for bar in page.locator("#traffic path.accepted").all()) > 50
    expect(page.locator("#depth polyline")).to_be_attached()
    expect(page.locator("#ages b").first).to_have_text("3")

    nats_server.stop()
    expect(page.locator("h1")).to_have_text("Not available just now")
    nats_server.start()
    expect(page.locator(".figure dd").first).to_have_text("3")
    node.stop()
    expect(page.get_by_role("alert")).to_contain_text("out of date")


def test_the_list_tells_states_apart_and_says_what_to_do(page, operator):
    listener, live = operator.enrol()
    _, waiting = operator.enrol(1)
    _, full = operator.enrol(9)
    hurried, expiring = operator.enrol()
    hurried.forward(hurried.did, "soon", expires_time=int(time.time()) + 3600)
    forgetful, stuck = operator.enrol(1)
    (letter,) = [forgetful.fetch() for _ in range(3)][-1]
    with listener.socket() as socket:
        listener.go_live(socket)
        sign_in(page, operator, "/mailboxes?sort=depth")
        for mailbox, state, advice in (
            (live, "Live", "Nothing to do"),
            (waiting, "Offline and waiting", "can trigger a push"),
            (full, "Near its limit", "MAILBOX_MAX_MESSAGES"),
            (expiring, "About to expire", "Wake the wallet"),
            (stuck, "Fetching without acknowledging", "messages-received"),
        ):
            page.get_by_label("State").get_by_role("link", name=state).click()
            expect(page.locator(".trouble")).to_contain_text(advice)
            expect(page.get_by_role("row").filter(has_text=mailbox)).to_contain_text(state)
    expect(page.locator("tbody tr")).to_have_count(1)
    page.get_by_role("link", name=stuck).click()
    page.locator("#waiting").get_by_title(letter.id).click()
    expect(page.locator(".timeline .event.delivered")).to_have_count(3)


def test_find_block_purge_and_remove(page, operator):
    agent, mailbox = operator.enrol(2)
    visited = []
    page.on("request", lambda request: visited.append(request.url))
    sign_in(page, operator)
    page.get_by_role("searchbox").fill(agent.did)
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_contain_text(mailbox)

    def act(name, notice):
        page.get_by_role("link", name=re.compile(f"^{name}")).click()
        page.get_by_role("button", name=name, exact=True).click()
        expect(page.get_by_role("status")).to_contain_text(notice)

    act("Block", "Blocked")
    assert agent.forward(agent.did, "refused").status == 404
    act("Unblock", "Unblocked")
    page.get_by_role("link", name="Purge mail").click()
    page.get_by_role("link", name="Cancel").click()
    assert agent.count() == 2
    act("Purge", "Purged 2 messages")
    expect(page.locator("#waiting")).to_contain_text("Nothing waits")
    page.get_by_role("link", name="Whole log").click()
    page.get_by_label("Events to show").select_option("purged")
    page.get_by_role("button", name="Filter").click()
    expect(page.locator("tbody .event")).to_have_text(["Purged", "Purged"])
    page.get_by_role("link", name=mailbox).first.click()
    act("Remove", "Removed the account")
    assert operator.lookup(agent.did).status == 404
    assert all(url.startswith(operator.node.operator_url) and "peer" not in url for url in visited)


def test_a_webhook_is_replayed(page, operator):
    attempt = operator.final_failure()
    sign_in(page, operator, "/webhooks?failed=true")
    page.locator(f'form[action="/webhooks/{attempt["position"]}/replay"] button').click()
    expect(page.get_by_role("status")).to_contain_text("posted again")
    expect(page.locator("tbody")).to_contain_text("Replayed")


def test_text_stays_text(page, operator):
    markup = '"><img id=planted src=/static/icon.svg>'
    sign_in(page, operator)
    page.goto(f"{operator.node.operator_url}/mailboxes?{quote(markup)}=1")
    expect(page.locator("main")).to_contain_text(markup)
    expect(page.locator("#planted")).to_have_count(0)


def test_every_page_fits_a_phone_in_light_and_dark(page, operator):
    operator.final_failure()
    _, mailbox = operator.enrol(9)
    message = operator.get(f"/mailboxes/{mailbox}/messages")["messages"][0]["id"]
    sign_in(page, operator)
    page.set_viewport_size({"width": 360, "height": 700})
    too_wide = (
        "[...document.querySelectorAll('html, .card')].filter(e => e.scrollWidth > e.clientWidth).length"
    )
    for path in (*SECTIONS, f"/mailboxes/{mailbox}", f"/mailboxes/{mailbox}/remove", f"/messages/{message}"):
        assert page.goto(operator.node.operator_url + path).status == 200
        assert page.evaluate(too_wide) == 0, path

    def brightness(scheme, part):
        page.emulate_media(color_scheme=scheme)
        return sum(map(int, re.findall(r"\d+", page.evaluate(f"getComputedStyle(document.body).{part}")))) / 3

    assert brightness("light", "color") < 60 < 200 < brightness("light", "backgroundColor")
    assert brightness("dark", "backgroundColor") < 60 < 200 < brightness("dark", "color")


def test_the_demo_marks_every_page_as_a_sample_and_leaves_nothing(page, tmp_path, cleanup):
    printed, scratch = tmp_path / "printed", tmp_path / "scratch"
    scratch.mkdir()
    demo = subprocess.Popen(
        [sys.executable, "-m", "mediator", "demo", "--console"],
        cwd=scratch,
        env=clean_environment() | {"TMPDIR": str(scratch)},
        stdout=cleanup.enter_context(printed.open("w")),
    )
    cleanup.callback(demo.kill)
    link = eventually(lambda: re.search(r"(http\S+)/sign-in\S+\n", printed.read_text()), 90)
    page.goto(link[0].strip())
    expect(page).to_have_url(link[1] + "/")
    expect(page.locator("#depth polyline")).to_be_attached()
    for path in (*SECTIONS, "/sign-in", "/missing"):
        page.goto(link[1] + path)
        expect(page.get_by_text("Sample traffic")).to_be_visible()
    demo.send_signal(signal.SIGINT)
    assert demo.wait(60) == 0
    assert not list(scratch.iterdir())
