"""A stranger has registered a name first. The operator sees that, and frees the name alone."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

import pytest

from mediator.didcomm.dids import alias
from support.agent import MEDIATION, Agent
from support.operator_tools import send
from support.v1_agent import V1Agent
from support.waiting import eventually


def name_of(operator, did):
    return operator.lookup(did).json["name"]


def listed(operator, name):
    return next((row for row in operator.get("/names")["names"] if row["id"] == name), None)


def free(operator, name, holder):
    return operator.call("POST", f"/names/{name}/free", holder=holder)


def contested(operator):
    """A DID that a stranger holds and a wallet has asked for, with each of them and its mailbox."""
    did, stranger, wallet = Agent(operator.node).did, operator.enrol(), operator.enrol()
    assert (stranger[0].update(did, "add"), wallet[0].update(did, "add")) == ("success", "client_error")
    return did, *stranger, *wallet


def test_a_refused_update_is_shown_and_the_name_is_freed_alone(operator):
    before = operator.get("/overview")["contested_names"]
    did, stranger, holder, wallet, asker = contested(operator)
    other, name = Agent(operator.node).did, name_of(operator, did)
    stranger.update(other, "add")
    stranger.forward(did, "queued")
    row = listed(operator, name)
    assert row == operator.get(f"/names/{name}")
    assert (row["holder"], row["proven"], [one["mailbox"] for one in row["asked"]]) == (
        holder,
        False,
        [asker],
    )
    assert operator.get("/overview")["contested_names"] == before + 1

    assert free(operator, name, holder).json == {"name": name, "mailbox": holder}
    assert wallet.forward(did, "nobody's").status == 404
    assert (listed(operator, name), operator.get("/overview")["contested_names"]) == (None, before)
    assert [stranger.update(spelling, "add") for spelling in (did, alias(did))] == ["client_error"] * 2
    assert wallet.update(did, "add") == "success"
    for label, to in {"long": did, "short": alias(did), "other": other}.items():
        assert wallet.forward(to, label).status == 200
    assert (wallet.drain(), stranger.drain()) == (["long", "short"], ["queued", "other"])
    page = stranger.ask(MEDIATION + "recipient-query", {"paginate": {"limit": 1, "offset": 0}}).body
    assert (page["dids"], page["pagination"]["remaining"]) == ([{"recipient_did": other}], 0)
    assert operator.actions(mailbox=holder) == [{"action": "free_name", "token_name": "operator"}]
    assert did not in json.dumps([row, operator.get("/events")]) + operator.node.log


def test_a_denied_enrolment_is_shown_and_a_blocked_account_gives_the_name_up(operator):
    (stranger, holder), wallet = operator.enrol(1), Agent(operator.node)
    stranger.update(wallet.did, "add")
    operator.call("POST", f"/mailboxes/{holder}/block")
    assert wallet.ask(MEDIATION + "mediate-request").type.endswith("deny")
    row = listed(operator, name := name_of(operator, wallet.did))
    assert (row["holder"], row["blocked"], [one["mailbox"] for one in row["asked"]]) == (holder, True, [None])
    assert free(operator, name, holder).status == 200
    assert wallet.ask(MEDIATION + "mediate-request").type.endswith("grant")
    operator.mailbox_when(holder, states=["blocked"], depth=1)
    # The stranger's removal takes nothing from the name's new holder.
    operator.call("DELETE", f"/mailboxes/{holder}")
    assert [wallet.forward(to, to[:10]).status for to in (wallet.did, alias(wallet.did))] == [200, 200]


def test_a_v1_key_is_contested_and_freed(operator):
    stranger, wallet, key = (
        V1Agent.enrolled(operator.node),
        V1Agent.enrolled(operator.node),
        V1Agent(operator.node).did,
    )
    assert (stranger.update(key, "add"), wallet.update(key, "add")) == ("success", "client_error")
    row = listed(operator, name_of(operator, key))
    assert free(operator, row["id"], row["holder"]).status == 200
    assert (stranger.update(key, "add"), wallet.update(key, "add")) == ("client_error", "success")


def test_asking_for_an_alias_contests_the_name_behind_it(operator):
    did, _, _, _, first = contested(operator)
    wallet, second = operator.enrol()
    assert wallet.update(alias(did), "add") == "client_error"
    assert name_of(operator, alias(did)) == name_of(operator, did)
    assert {one["mailbox"] for one in listed(operator, name_of(operator, did))["asked"]} == {first, second}


def test_only_the_holder_that_was_shown_loses_the_name(operator):
    did, _, holder, wallet, asker = contested(operator)
    name = name_of(operator, did)
    assert (
        operator.with_token("looks-on", "read").call("POST", f"/names/{name}/free", holder=holder).status
        == 403
    )
    assert operator.call("POST", f"/names/{name}/free").status == 400
    operator.call("DELETE", f"/mailboxes/{holder}")
    assert free(operator, name, holder).status == 404
    assert wallet.update(did, "add") == "success"
    assert free(operator, name, holder).status == 409
    assert (operator.lookup(did).json["mailbox"], listed(operator, name)) == (asker, None)


def test_a_name_whose_keys_were_proven_is_not_freed(operator):
    (wallet, holder), (stranger, _) = operator.enrol(), operator.enrol()
    before = operator.get("/overview")["contested_names"]
    assert stranger.update(wallet.did, "add") == "client_error"
    name = name_of(operator, wallet.did)
    assert listed(operator, name)["proven"]
    assert operator.get("/overview")["contested_names"] == before
    assert free(operator, name, holder).status == 409
    assert wallet.count() == 0


def test_a_holder_that_registers_in_a_loop_does_not_win_the_name_back(operator):
    did, stranger, holder, wallet, asker = contested(operator)
    results, stop = [], threading.Event()

    def insist():
        while not stop.is_set() and len(results) < 5000:
            results.append(stranger.update(did, "add"))

    with ThreadPoolExecutor() as pool:
        insisting = pool.submit(insist)
        try:
            eventually(lambda: results)
            assert free(operator, name_of(operator, did), holder).status == 200
            eventually(lambda: results.count("client_error") > 3)
            assert wallet.update(did, "add") == "success"
        finally:
            stop.set()
    insisting.result()
    assert operator.lookup(did).json["mailbox"] == asker


def test_a_token_that_only_reads_is_offered_no_freeing(operator):
    did, _, holder, _, _ = contested(operator)
    (headers, csrf), path = (
        operator.with_token("reader", "read").session(),
        f"/names/{name_of(operator, did)}",
    )
    page = send(operator.node, "GET", path, headers=headers)
    assert holder in page.text and "Free this name" not in page.text
    assert (
        send(operator.node, "POST", path, urlencode({"csrf": csrf, "holder": holder}), headers).status == 403
    )


@pytest.mark.long
def test_the_commands_list_and_free(operator):
    did, _, holder, wallet, asker = contested(operator)
    run, name = operator.node.run, name_of(operator, did)
    assert "See: mediator names list" in run("status").stdout
    (row,) = [line for line in run("names", "list").stdout.splitlines() if name in line]
    assert holder in row and asker in row
    assert json.loads(run("names", "show", did, "--json").stdout) == listed(operator, name)
    declined = run("names", "free", did)
    assert (declined.returncode, holder in declined.stderr) == (1, True)
    for args, cause in ((["--yes"], "--from"), (["--yes", "--from", asker], "nothing was freed")):
        refused = run("names", "free", name, *args)
        assert (refused.returncode, cause in refused.stderr) == (1, True)
    assert wallet.update(did, "add") == "client_error"
    assert "Freed the name" in run("names", "free", did, stdin="y\n").stdout
    assert wallet.update(did, "add") == "success"
