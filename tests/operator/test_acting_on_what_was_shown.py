"""An action that destroys something hits what the operator saw, whatever has changed since."""

import html
import re
import subprocess
import sys
from urllib.parse import urlencode

import pytest
from operator_tools import send

from support.node import clean_environment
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


def with_the_command(operator, cleanup):
    node, asked = operator.node, operator.node.folder / "asked"
    command = subprocess.Popen(
        [sys.executable, "-m", "mediator", "mailbox", "unheard", "--days", "100", "--remove"],
        cwd=node.folder,
        env=clean_environment() | {"OPERATOR_LISTEN": node.env["OPERATOR_LISTEN"]},
        stdin=subprocess.PIPE,
        stderr=cleanup.enter_context(asked.open("w")),
    )
    cleanup.callback(command.kill)
    eventually(lambda: "[y/N]" in asked.read_text())
    return lambda: command.communicate(b"y\n", 60)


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
