"""A server's wall clock is stepped under running nodes, and between their runs."""

import os
import time
from datetime import datetime

import pytest

from support.agent import Agent, labels
from support.jetstream import api, events, stored_mail
from support.nats_server import url_of
from support.stepped_server import (
    WallClock,
    leader_of,
    needs_stepped_server,
    stepped_cluster,
    stepped_server,
)
from support.waiting import eventually
from support.web_server import WebServer

DAY = 86_400
PAUSED, RESUMED = "expiry is paused: the clock of the NATS server", "the clocks agree again"
BEHIND = "mail is refused, because the clock of the NATS server is"


@pytest.fixture
def server(tmp_path, cleanup):
    return stepped_server(tmp_path / "nats", cleanup)


@pytest.fixture
def machine(tmp_path, make_mediator):
    """A node with the embedded server, not yet started, and the clock that they share."""
    clock = WallClock(tmp_path / "machine")
    path = os.pathsep.join([str(tmp_path / "machine"), os.environ["PATH"]])
    return make_mediator(PATH=path, **clock.node_environment), clock


def with_mail(node):
    bob = Agent.enrolled(node)
    bob.receive_mail("before")
    eventually(lambda: events(node.nats_url, "delivery.accepted"))
    return bob


def wait_out_first_age_check(url):
    """A replica checks `max_age` two seconds after its first message, and then not until that is due."""
    first = datetime.fromisoformat(events(url)[-1]["time"]).timestamp()
    eventually(lambda: time.time() > first + 4)


def assert_is_served_in_doubt(node, bob, named):
    eventually(lambda: PAUSED in node.log)
    bob.receive_mail("meanwhile")
    batch = bob.fetch()
    assert labels(batch) == ["before", "meanwhile"]
    (event,) = eventually(lambda: events(node.nats_url, "delivery.delivered", message=batch[-1].id))
    assert abs(datetime.fromisoformat(event["time"]).timestamp() - time.time()) < 3600
    doctor = node.run("doctor")
    assert doctor.returncode and named in " ".join(doctor.stdout.split()), doctor.stdout


def assert_nothing_was_lost(node, bob):
    eventually(lambda: RESUMED in node.log)
    bob.receive_mail("after")
    assert bob.drain() == ["before", "meanwhile", "after"]
    assert events(node.nats_url, "delivery.failed") == []


@needs_stepped_server
def test_a_server_steps_ahead_and_a_node_starts_meanwhile(server, start_mediator):
    node = start_mediator(NATS_URL=server.url)
    bob = with_mail(node)
    node.stop()
    server.clock.step(15 * DAY)
    assert_is_served_in_doubt(node.start(), bob, "s ahead of the store's time")
    server.clock.step(0)
    assert_nothing_was_lost(node, bob)


@needs_stepped_server
def test_the_embedded_server_steps_ahead_with_its_node(machine):
    node, clock = machine
    bob = with_mail(node.start())
    clock.step(15 * DAY)
    assert_is_served_in_doubt(node, bob, "s ahead of the store's time")
    clock.step(0)
    assert_nothing_was_lost(node, bob)


@needs_stepped_server
@pytest.mark.cluster
def test_one_server_of_three_is_ahead_and_leads_the_journal(tmp_path, cleanup, start_mediator):
    servers = stepped_cluster(tmp_path, cleanup)
    node = start_mediator(NATS_URL=url_of(servers))
    bob = with_mail(node)
    wait_out_first_age_check(node.nats_url)
    wrong = leader_of(servers, "mediator_JOURNAL")
    wrong.clock.step(15 * DAY)
    assert_is_served_in_doubt(node, bob, f"server {wrong.config['server_name']} is")
    wrong.clock.step(0)
    assert_nothing_was_lost(node, bob)


@needs_stepped_server
@pytest.mark.logs_errors(BEHIND)
def test_a_boot_far_behind_refuses_mail_until_the_clock_is_right(machine):
    node, clock = machine
    bob = with_mail(node.start())
    node.stop()
    clock.step(-30 * DAY)
    node.start()
    assert bob.forward(bob.did, "refused").status == 503
    assert BEHIND in node.log
    assert "Mail is refused" in node.run("doctor").stdout
    assert labels(bob.fetch()) == ["before"]
    clock.step(0)
    eventually(lambda: bob.forward(bob.did, "after").status == 200)
    assert bob.drain() == ["before", "after"]


@needs_stepped_server
def test_a_long_downtime_expires_mail_and_if_the_clock_was_wrong_refuses_none_afterwards(machine):
    node, clock = machine
    bob = with_mail(node.start())
    node.stop()
    clock.step(15 * DAY)
    node.start()
    eventually(lambda: events(node.nats_url, "delivery.failed", reason="expired"))
    bob.receive_mail("ahead")
    node.stop()
    clock.step(0)
    node.start()
    bob.receive_mail("after")
    assert bob.drain() == ["ahead", "after"] and PAUSED not in node.log


@needs_stepped_server
@pytest.mark.logs_errors(BEHIND)
def test_the_operator_accepts_the_time_for_a_store_that_was_made_in_the_future(machine):
    node, clock = machine
    clock.step(400 * DAY)
    bob = with_mail(node.start())
    clock.step(0)
    eventually(lambda: PAUSED in node.log)
    declined = node.run("provision", stdin="n\n")
    assert declined.returncode and "Would accept the servers' time" in declined.stdout
    assert "No limit is lowered" in node.run("provision", "--yes", RETENTION_DAYS=1).stderr
    assert bob.forward(bob.did, "after").status == 503
    assert node.run("provision", "--yes").returncode == 0
    eventually(lambda: bob.forward(bob.did, "after").status == 200)
    assert bob.drain() == ["before", "after"]


@needs_stepped_server
@pytest.mark.logs_errors("has lost 1 accepted")
def test_fresh_mail_that_max_age_removes_is_reported_as_lost(server, start_mediator):
    node = start_mediator(NATS_URL=server.url)
    bob = with_mail(node)
    server.clock.step(15 * DAY)
    eventually(lambda: PAUSED in node.log)
    # A server applies `max_age` as it starts.
    server.stop()
    server.start()
    (event,) = eventually(lambda: events(server.url, "delivery.failed"), 60)
    assert (event["data"]["reason"], stored_mail(server.url), bob.count()) == ("lost", 0, 0)


@needs_stepped_server
def test_a_webhook_that_was_put_off_while_the_server_was_ahead_is_retried(server, start_mediator, cleanup):
    answers = [500]
    receiver = WebServer(lambda _: answers[0])
    cleanup.callback(receiver.close)
    hooks = {"WEBHOOK_URL": receiver.url, "WEBHOOK_SECRET": "whsec_" + "A" * 44}
    node = start_mediator(NATS_URL=server.url, **hooks)
    bob = Agent.enrolled(node)

    def queued():
        return api(server.url, "STREAM.INFO.mediator_WEBHOOKS")["state"]["messages"]

    server.clock.step(DAY)
    eventually(lambda: PAUSED in node.log)
    before = api(server.url, "STREAM.INFO.mediator_ATTEMPTS")["state"]["last_seq"]
    bob.receive_mail("one")
    eventually(lambda: api(server.url, "STREAM.INFO.mediator_ATTEMPTS")["state"]["last_seq"] > before)
    server.clock.step(0)
    assert queued()
    answers[0] = 200
    eventually(lambda: not queued())
