"""Whatever one address takes of what clients share, a wallet at another address is served."""

import time
from functools import partial
from pathlib import Path

import pytest
from hogs import node as node_hogs
from hogs import stores

from mediator.config import limits_page
from mediator.config.settings import Settings
from mediator.config.shared import shared_things
from mediator.didcomm.identity import Identity
from mediator.telemetry.counts import POST_OUTCOMES, REFUSALS
from mediator.telemetry.metrics import OF_PROCESS, OF_STORE
from support.agent import PICKUP, Agent, labels, letters
from support.crowding import OTHER, at

ROWS = shared_things(Settings.model_construct())
HOGS = vars(node_hogs) | {"registry": stores.registry, "mail": stores.mail, "handshakes": stores.handshakes}
ROUNDS = 3


def one_round(node, number):
    """The seconds that each step takes."""
    seconds = {}

    def step(name, work):
        began = time.monotonic()
        result = work()
        seconds[name] = time.monotonic() - began
        return result

    def collect_on_a_socket():
        with wallet.socket(additional_headers=at(OTHER)) as socket:
            socket.send(wallet.seal(PICKUP + "delivery-request", {"limit": 1}))
            return labels(letters(wallet.next_message(socket)))

    wallet, name = step("enrol", lambda: Agent.enrolled(node, **at(OTHER))), Identity.generate().did
    assert step("add a name", lambda: wallet.update(name, "add")) == "success"
    assert step("be sent mail", lambda: wallet.forward(name, number, 2000)).status == 200
    assert step("collect on a socket", collect_on_a_socket) == [number]
    assert step("collect", wallet.drain) == [number]
    return seconds


@pytest.mark.slow
@pytest.mark.parametrize("name", ROWS)
def test_one_address_takes_all_it_can(name, start_mediator):
    with HOGS[name](partial(start_mediator, TRUSTED_PROXIES="127.0.0.1")) as node:
        rounds = [one_round(node, number) for number in range(ROUNDS)]
    best = {step: min(seconds[step] for seconds in rounds) for step in rounds[0]}
    assert max(best.values()) < 1, rounds


@pytest.mark.parametrize("name", ROWS)
def test_a_row_has_a_hog_and_a_metric(name):
    assert name in HOGS
    row = ROWS[name]
    assert row.metric in {metric.name for metric in (*OF_PROCESS, *OF_STORE)}
    assert row.label in {"refusals": REFUSALS, "endpoint.posts": ("", *POST_OUTCOMES)}.get(
        row.metric, [row.label]
    )


def test_the_page_is_current():
    page = (Path(__file__).parents[2] / "docs" / "limits.md").read_text()
    assert page == limits_page.with_table(page), "run `make docs`"
