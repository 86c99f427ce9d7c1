"""Finding the accounts that take most of the registry."""

import shutil

from bridge.errors import Conflict, MailboxFull, StoreFull
from mediator.operator.inputs import refusal
from support.operator_tools import Operator, send
from support.waiting import eventually


def test_mailboxes_are_sorted_by_what_they_take_of_the_registry(start_mediator):
    node = start_mediator()
    operator = Operator(node).ready()
    (_, plain), (named, most), (phone, some) = (operator.enrol() for _ in range(3))
    names = [f"did:example:{n}" + "x" * 8000 for n in range(3)]
    for name in names:
        assert named.update(name, "add") == "success"
    assert (
        phone.request("push-notifications-fcm/1.0/set-device-info", {"device_token": "t" * 4000}).status
        == 200
    )

    def in_units_of_4_kb():
        page = operator.get("/mailboxes", sort="registry")["mailboxes"]
        return [(mailbox["id"], mailbox["registry_bytes"] // 4000) for mailbox in page]

    eventually(lambda: in_units_of_4_kb() == [(most, 6), (some, 1), (plain, 0)])
    first = operator.get("/mailboxes", sort="registry", limit=1)
    assert operator.get("/mailboxes", sort="registry", cursor=first["next"])["mailboxes"][0]["id"] == some
    listed = node.run("mailbox", "list", "--sort", "registry").stdout
    assert "registry" in listed.lower()
    assert listed.index(most) < listed.index(some) < listed.index(plain)
    page = send(node, "GET", "/mailboxes?sort=registry", headers=operator.session()[0]).text
    assert 'data-name="Registry"' in page
    assert page.index(most) < page.index(some) < page.index(plain)

    for name in names:
        assert named.update(name, "remove") == "success"
    eventually(lambda: in_units_of_4_kb() == [(some, 1), (most, 0), (plain, 0)])
    # The figures come from the records alone, so a store of an earlier release has them too.
    node.stop()
    shutil.rmtree(node.data_dir / "cache")
    node.start()
    operator.ready()
    eventually(lambda: in_units_of_4_kb() == [(some, 1), (most, 0), (plain, 0)])


def test_a_store_error_without_a_message_is_still_explained():
    for kind in (StoreFull, MailboxFull, Conflict):
        assert refusal(kind()).detail.partition(": ")[2].strip(".")
