import itertools
from contextlib import suppress

import pytest
from faults.disks import FULL_DISK_ERRORS, Disk, needs_root
from faults.kinds import paused

from bridge.mail.disk import working_room
from support.agent import PICKUP, Agent, labels, letters
from support.jetstream import with_nats
from support.nats_server import NatsServer
from support.waiting import eventually

pytestmark = [pytest.mark.slow, needs_root, pytest.mark.logs_errors(FULL_DISK_ERRORS)]

STORE_FULL = (503, "e.p.me.res.storage.full")


@pytest.fixture
def disk(tmp_path, cleanup):
    return Disk(tmp_path, cleanup, 64)


@pytest.fixture
def node(disk, start_mediator):
    node = start_mediator(DATA_DIR=disk.path / "data", RATE_LIMIT=0)
    node.data_dir = disk.path / "data"
    return node


def drain_patiently(wallet):
    """What was delivered and then confirmed as acknowledged. A request may fail while the server restarts."""
    collected = []

    def round_finds_nothing():
        answer = wallet.request(PICKUP + "delivery-request", {"limit": 10})
        if answer.status != 200 or not (batch := letters(answer.message)):
            return answer.status == 200
        collected.extend(label for label in labels(batch) if label not in collected)
        wallet.request(PICKUP + "messages-received", {"message_id_list": [item.id for item in batch]})
        return False

    eventually(round_finds_nothing, 90)
    return collected


def resumes(wallet):
    eventually(lambda: wallet.forward(wallet.did, "again").status == 200, 90, 0.2)
    return drain_patiently(wallet) == ["again"]


def test_mail_is_refused_while_there_is_room_to_work(disk, node):
    bob, server = Agent.enrolled(node), node.embedded_process.pid
    for stored in itertools.count():
        if (answer := bob.forward(bob.did, stored, 500_000)).status != 200:
            break
    assert answer.problem == STORE_FULL
    assert stored > 50
    assert disk.usage.free > working_room(disk.usage.total) / 3
    assert node.is_ready()
    assert bob.drain() == list(range(stored))
    assert resumes(bob)
    assert node.embedded_process.pid == server


def test_wallets_drain_a_disk_that_is_full_to_the_last_byte_and_service_resumes(disk, node):
    bob = Agent.enrolled(node)
    bob.receive_mail(*range(300))
    # The node sleeps through it, so that the server is the first to find the disk full.
    with paused(node):
        disk.fill()
        assert disk.usage.free == 0
        with suppress(TimeoutError):
            with_nats(node.nats_url, lambda client: client.request("mediator.journal", bytes(20_000), 2))
    assert drain_patiently(bob) == list(range(300))
    assert bob.forward(bob.did, "refused").problem == STORE_FULL
    assert "is full" in node.log and "writes no more" in node.log
    disk.free()
    assert resumes(bob)


def test_a_node_starts_on_a_full_disk(disk, node):
    bob = Agent.enrolled(node)
    bob.receive_mail(*range(20))
    node.stop()
    disk.fill()
    node.start()
    assert drain_patiently(bob) == list(range(20))


def test_service_resumes_even_after_the_spare_room_was_taken_too(disk, node):
    bob = Agent.enrolled(node)
    bob.receive_mail(*range(20))

    def all_is_taken():
        disk.fill()
        bob.request(PICKUP + "delivery-request", {"limit": 20})
        return not any((node.data_dir / "nats/spare").iterdir()) and not node.is_ready()

    eventually(all_is_taken, 120)
    disk.free()
    assert sorted(drain_patiently(bob)) == list(range(20))
    assert resumes(bob)
    eventually(lambda: node.is_ready() and any((node.data_dir / "nats/spare").iterdir()))


def test_a_server_of_others_that_fails_to_write_is_reported(disk, tmp_path, cleanup, start_mediator):
    server = NatsServer(tmp_path / "nats", jetstream={"store_dir": str(disk.path)})
    cleanup.callback(server.kill)
    node = start_mediator(NATS_URL=server.start().url)
    bob = Agent.enrolled(node)
    bob.receive_mail("before")
    disk.fill()
    assert bob.forward(bob.did, "refused", 50_000).status == 503
    disk.free()
    eventually(lambda: not node.is_ready() and "takes no writes" in node.log)
    doctor = node.run("doctor")
    assert doctor.returncode and "takes no writes" in doctor.stdout

    server.kill()
    server.start()
    eventually(node.is_ready)
    assert drain_patiently(bob) == ["before"]
    assert resumes(bob)
