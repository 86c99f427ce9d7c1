"""The operator's commands, beside a real `mediator serve`."""

import asyncio
import json
import subprocess
import sys
import time

import pytest

from bench.ports import free_port
from bridge.accounts.records import AccountRecord
from bridge.errors import SetupError
from mediator.cli import COMMANDS
from mediator.config.settings import load_settings
from mediator.operator import typed
from mediator.operator.token import operator_token
from support.operator_tools import Operator, answering
from support.waiting import eventually


def output(operator, *args, **options):
    result = operator.node.run(*args, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.long
def test_status_list_and_show_point_at_the_agent_that_never_acknowledges(operator):
    agent, mailbox = operator.enrol(2, size=1024)
    batch = [agent.fetch() for _ in range(3)][-1]
    operator.mailbox_when(mailbox, deliveries=3)
    status = output(operator, "status")
    assert "1 mailbox is fetching without acknowledging" in status
    suggested = status.partition("See: mediator ")[2].split()
    _, row = output(operator, *suggested).splitlines()
    assert row.split()[:4] == [mailbox, "2", "2", "KiB"]
    shown = output(operator, "mailbox", "show", agent.did)
    assert "messages-received" in shown and all(letter.id in shown for letter in batch)
    assert json.loads(output(operator, "status", "--json"))["states"]["unacknowledged"] == 1
    timeline = output(operator, "events", "--message", batch[0].id)
    assert "Accepted" in timeline and "delivery 3" in timeline


def test_destruction_needs_a_yes(operator):
    agent, mailbox = operator.enrol(2)
    for command, answer in (("purge", ""), ("remove", "n\n")):
        refused = operator.node.run("mailbox", command, mailbox, stdin=answer)
        assert refused.returncode == 1
        assert "holds 2 messages" in refused.stderr and "Nothing was changed" in refused.stderr
    assert agent.count() == 2
    assert json.loads(output(operator, "mailbox", "purge", mailbox, "--json", stdin="y\n"))["purged"] == 2
    assert agent.count() == 0
    assert "Removed the account" in output(operator, "mailbox", "remove", agent.did, "--yes")
    assert operator.lookup(agent.did).status == 404


def test_block_and_unblock(operator):
    agent, mailbox = operator.enrol()
    output(operator, "mailbox", "block", mailbox)
    assert agent.forward(agent.did, "refused").status == 404
    output(operator, "mailbox", "unblock", mailbox.upper())
    assert agent.forward(agent.did, "taken").status == 200


def test_webhooks_are_listed_and_replayed(operator):
    position = str(operator.final_failure()["position"])
    row = output(operator, "webhooks", "list", "--failed").partition("ANSWER\n")[2].splitlines()[0]
    assert row.split()[0] == position and row.endswith("failed   HTTP 500: the receiver refused it")
    output(operator, "webhooks", "replay", position)
    assert operator.get("/webhooks", before=int(position) + 1)["attempts"][0]["replayed"]
    assert "replayed already" in output(operator, "webhooks", "replay", position)
    failed = eventually(lambda: operator.get("/webhooks")["unreplayed"])
    assert json.loads(output(operator, "webhooks", "replay", "--all", "--json")) == {"queued": failed}


def test_limits_as_people_type_them(operator):
    agent, mailbox = operator.enrol()
    said = output(operator, "mailbox", "limit", agent.did, "--messages", "5,000", "--bytes", "100 mib")
    assert said == "Set the limits to 5,000 messages and 100 MiB.\n"
    output(operator, "mailbox", "limit", mailbox, "--messages", "Default")
    assert "10 messages (default) and 100 MiB\n" in output(operator, "mailbox", "show", mailbox)


@pytest.mark.parametrize("text", ["1.000", "1,5", "-1", "5k", "\u0665"])
def test_a_limit_that_could_be_misread_is_refused(text):
    with pytest.raises(ValueError, match="a whole number"):
        typed.message_limit(text)


@pytest.mark.long
@pytest.mark.parametrize(("days", "warned"), [("89", True), ("90", False)])
def test_fewer_days_than_a_wallet_may_stay_away_get_a_warning(operator, days, warned):
    assert ("BC Wallet" in operator.node.run("mailbox", "unheard", "--days", days).stderr) == warned
    assert bool(operator.get("/unheard", days=days)["warning"]) == warned


def test_unheard_accounts_are_removed_only_after_a_yes(operator):
    agent, mailbox = operator.enrol(2)
    operator.last_heard(mailbox, 400)

    async def abandon_more_than_one_request_removes():
        async with operator.registry() as (records, _):
            for number in range(1, 505):
                await records.write(
                    f"account.{number:016x}",
                    AccountRecord(f"{number:032x}", heard=time.time() - 380 * 86_400),
                    0,
                )

    asyncio.run(abandon_more_than_one_request_removes())
    operator.mailbox_when(f"{504:016x}", depth=0)
    refused = operator.node.run("mailbox", "unheard", "--days", "365", "--remove")
    assert mailbox in refused.stdout and "Remove 505 accounts, holding 2 messages?" in refused.stderr
    assert len(refused.stdout.splitlines()) == 1 + 505
    assert (refused.returncode, operator.lookup(agent.did).status) == (1, 200)
    said = output(operator, "mailbox", "unheard", "--days", "365", "--remove", stdin="y\n")
    assert said.endswith("Removed 505 accounts, and purged 2 messages.\n")
    assert operator.lookup(agent.did).status == 404


@pytest.mark.long
def test_a_token_is_made_used_and_revoked(operator):
    token = output(operator, "tokens", "create", "Sign-Up", "--scope", "Invite, read").strip()
    assert output(operator, "tokens", "list").splitlines()[1].split()[:2] == ["sign-up", "invite,read"]
    invitation = json.loads(output(operator, "invite", "--json", OPERATOR_TOKEN=token))
    assert invitation["did"].startswith("did:peer:2")
    eventually(lambda: {"action": "invite", "token_name": "sign-up"} in operator.actions())
    output(operator, "tokens", "revoke", "sign-up")
    assert "revoked" in operator.node.run("invite", OPERATOR_TOKEN=token).stderr


@pytest.mark.long
def test_following_skips_and_repeats_nothing_across_a_restart(start_mediator, cleanup):
    node = start_mediator()
    agent, _ = Operator(node).ready().enrol(2)
    printed, complaints = node.folder / "events.out", node.folder / "events.err"
    follower = subprocess.Popen(
        [sys.executable, "-m", "mediator", "events", "--follow", "--json", "--type", "delivery.accepted"],
        cwd=node.folder,
        env=node.environment({}),
        stdout=cleanup.enter_context(printed.open("w")),
        stderr=cleanup.enter_context(complaints.open("w")),
    )
    cleanup.callback(follower.wait)
    cleanup.callback(follower.kill)
    eventually(lambda: printed.read_text().count("\n") == 2)
    node.stop()
    eventually(lambda: "Still trying" in complaints.read_text())
    node.start()
    agent.receive_mail("third", "fourth")
    eventually(lambda: printed.read_text().count("\n") >= 4)
    followed = [json.loads(line)["event"]["data"]["message"] for line in printed.read_text().splitlines()]
    assert followed == [letter.id for letter in agent.fetch()]


@pytest.mark.long
def test_failures_name_the_fix(operator):
    for args, env, fix in (
        (["status"], {"OPERATOR_LISTEN": free_port()}, "Is `mediator serve` running?"),
        (["status"], {"OPERATOR_LISTEN": operator.node.port}, "is not the operator API"),
        (["status"], {"DATA_DIR": "elsewhere"}, "Set OPERATOR_TOKEN"),
        (["status"], {"OPERATOR_TOKEN": "not the right token"}, "That token is wrong"),
        (["mailbox", "show", "../overview"], {}, "16 hexadecimal digits"),
    ):
        result = operator.node.run(*args, **env)
        assert (result.returncode, result.stdout) == (1, "")
        assert fix in result.stderr and "Traceback" not in result.stderr


def test_an_answer_cannot_drive_the_terminal(operator):
    problem = {"status": 400, "title": "", "detail": "a\x1b]0;title\x07b\x9b2J"}
    with answering(400, json.dumps(problem).encode()) as server:
        result = operator.node.run("status", OPERATOR_LISTEN=server.address)
    assert result.stderr == "mediator: a ]0;title b 2J\n"


def test_a_token_file_that_was_emptied_lets_nobody_in(tmp_path):
    (tmp_path / "operator-token").write_text("\n")
    with pytest.raises(SetupError, match="16 or more"):
        operator_token(load_settings(data_dir=tmp_path, operator_token=None), create=True)


def test_help_and_status_load_no_server(operator):
    for args, printed in ((["--help"], COMMANDS), (["status"], ["Accounts"])):
        result = operator.node.run(*args, PYTHONPROFILEIMPORTTIME=1)
        loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
        assert all(word in result.stdout for word in printed)
        assert "typer" in loaded and not loaded & {"uvicorn", "starlette", "joserfc", "nats", "aiohttp"}
