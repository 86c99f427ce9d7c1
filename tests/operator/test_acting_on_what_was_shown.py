"""An action that destroys something hits what the operator saw, whatever has changed since."""

import html
import re
import subprocess
import sys
from urllib.parse import urlencode

import pytest

from support.agent import Agent
from support.node import clean_environment
from support.operator_tools import send
from support.waiting import eventually


def shown_form(operator, path):
    """Loads a page of the console. Calling the result sends its last form as it was shown."""
    headers, _ = operator.session()
    form = send(operator.node, "GET", path, headers=headers).text.rpartition("<form")[2]
    fields = {name: html.unescape(text) for name, text in re.findall(r'name="(\w+)" value="([^"]*)"', form)}
    return lambda: send(operator.node, "POST", path.partition("?")[0], urlencode(fields), headers)


def in_the_console(operator, _):
    return shown_form(operator, "/mailboxes/unheard?days=100")


def through_the_api(operator, _):
    shown = {row["id"]: row["newest"] for row in operator.get("/unheard", days=100)["mailboxes"]}
    return lambda: operator.call("POST", "/unheard/remove", {"days": 100, "mailboxes": shown})


def asking(node, cleanup, *args):
    """Runs a command until it asks. Calling the result answers yes, and gives what it then complains of."""
    asked = node.folder / "asked"
    command = subprocess.Popen(
        [sys.executable, "-m", "mediator", *args],
        cwd=node.folder,
        env=clean_environment() | {name: node.env[name] for name in ("LISTEN", "OPERATOR_LISTEN")},
        stdin=subprocess.PIPE,
        stderr=cleanup.enter_context(asked.open("w")),
    )
    cleanup.callback(command.kill)
    eventually(lambda: "[y/N]" in asked.read_text())

    def agree():
        command.communicate(b"y\n", 60)
        return asked.read_text().partition("[y/N]")[2]

    return agree


def with_the_command(operator, cleanup):
    return asking(operator.node, cleanup, "mailbox", "unheard", "--days", "100", "--remove")


@pytest.mark.long
@pytest.mark.parametrize("preview", [in_the_console, through_the_api, with_the_command])
def test_an_unheard_account_that_was_not_shown_stays(operator, cleanup, preview):
    agents, boxes = {}, {}
    for name in ("shown", "shown, then blocked", "hidden"):
        agents[name], boxes[name] = operator.enrol(1)
        operator.last_heard(boxes[name], 200)
        cleanup.callback(operator.call, "DELETE", f"/mailboxes/{boxes[name]}")
    operator.call("POST", f"/mailboxes/{boxes['hidden']}/block")
    confirm = preview(operator, cleanup)
    operator.call("POST", f"/mailboxes/{boxes['shown, then blocked']}/block")
    operator.call("POST", f"/mailboxes/{boxes['hidden']}/unblock")
    confirm()
    assert [name for name, agent in agents.items() if operator.lookup(agent.did).status == 404] == ["shown"]
    assert agents["hidden"].drain() == ["private-0"]


def test_a_live_account_is_not_removed_as_unheard(operator):
    agent, mailbox = operator.enrol()
    with agent.socket() as socket:
        agent.go_live(socket)
        operator.mailbox_when(mailbox, states=["live"])
        operator.last_heard(mailbox, 200)
        result = operator.call("POST", "/unheard/remove", {"days": 100, "mailboxes": {mailbox: None}})
    assert result.json == {"removed": 0, "purged": 0, "kept": 1}
    assert agent.count() == 0


def test_another_mailboxs_newest_message_destroys_nothing(operator):
    (agent, mailbox), (_, other) = operator.enrol(1), operator.enrol(3)
    through = operator.get(f"/mailboxes/{other}")["newest"]
    for method, path in (("POST", f"/mailboxes/{mailbox}/purge"), ("DELETE", f"/mailboxes/{mailbox}")):
        refusal = operator.call(method, path, through=through)
        assert (refusal.status, "of this mailbox" in refusal.text) == (400, True)
    assert agent.count() == 1


def test_a_token_that_took_the_name_of_the_one_shown_is_not_revoked(operator):
    operator.with_token("desk", "read")
    confirm = shown_form(operator, "/tokens/desk/revoke")
    operator.call("DELETE", "/tokens/desk")
    successor = operator.with_token("desk", "read")
    refusal = confirm()
    assert (refusal.status, "nothing was revoked" in refusal.text) == (409, True)
    assert successor.call("GET", "/overview").status == 200
    assert shown_form(operator, "/tokens/desk/revoke")().status == 303
    assert successor.call("GET", "/overview").status == 401


@pytest.mark.slow
def test_retiring_keys_cuts_off_no_account_that_was_not_counted(start_mediator, cleanup):
    node = start_mediator()
    assert node.run("keys", "rotate", "--yes").returncode == 0
    confirm = asking(node, cleanup, "keys", "retire")
    on_the_old_keys = Agent.enrolled(node)
    assert "Nothing was retired" in confirm()
    assert on_the_old_keys.count() == 0
