"""For each thing of a node that clients share, one address takes all that it can while the block runs."""

import os
import socket
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from mediator.didcomm.identity import Identity
from mediator.didcomm.keys import PrivateKey
from mediator.didcomm.limits import WEB_MAX_CONCURRENT_FETCHES
from support.agent import MEDIATION, PICKUP, Agent, letter
from support.crowding import HOG, OTHER, Crowd, at, frame, wallet_with_mail
from support.fcm import Fcm
from support.jetstream import events
from support.posted_agent import Endpoints
from support.v1_agent import PICKUP_1, V1Agent
from support.waiting import eventually
from support.web_server import HANG, WebServer

BUSY, CLOSE_FRAME = b"HTTP/1.1 503", b"\x88"


@contextmanager
def repeating(work, threads=4):
    """Enters the block once the work has been done a few times."""
    stop, rounds = threading.Event(), []

    def repeat():
        while not stop.is_set():
            rounds.append(work())

    with ThreadPoolExecutor(threads) as pool:
        running = [pool.submit(repeat) for _ in range(threads)]
        try:
            eventually(lambda: len(rounds) >= 3 * threads or any(one.done() for one in running))
            yield
        finally:
            stop.set()
    for one in running:
        one.result()


def waiting_pickups(node, count):
    """A first request, and `count` that each wait for seconds because its batch is never confirmed."""
    hog = wallet_with_mail(node, 1, 0, V1Agent)
    first, *rest = (hog.seal(PICKUP_1 + "batch-pickup", {"batch_size": 1}) for _ in range(count + 1))
    return first, rest


@contextmanager
def time(start):
    node = start()
    hog = wallet_with_mail(node, 3, 690_000)
    request = hog.seal(PICKUP + "delivery-request", {"limit": 10, "after": ""})
    with repeating(lambda: hog.post(request).status, threads=8):
        yield node


@contextmanager
def requests(start):
    node = start(MAX_REQUESTS=64)
    first, rest = waiting_pickups(node, 100)
    with Crowd(node) as crowd:
        crowd.socket(frame(first)).recv(1)
        for request in rest:
            crowd.post(request)
        eventually(lambda: crowd.answered(BUSY))
        yield node


@contextmanager
def frames(start):
    node = start(MAX_REQUESTS=64)
    first, rest = waiting_pickups(node, 200)
    with Crowd(node) as crowd:
        sockets = [crowd.socket() for _ in range(1 + len(rest))]
        for connection, request in zip(sockets, (first, *rest), strict=True):
            connection.sendall(frame(request))
        eventually(crowd.answered)
    yield node


@contextmanager
def bytes_in(start):
    node, unfinished = start(), frame(bytes(2**20))[:-1]
    with Crowd(node) as posts, Crowd(node) as sockets:
        for _ in range(260):
            posts.post(bytes(2**20 - 1), missing=1)
            sockets.socket(unfinished)
        eventually(lambda: posts.answered(BUSY) and sockets.answered(CLOSE_FRAME))
        yield node


@contextmanager
def bytes_out(start):
    node = start()
    hog = wallet_with_mail(node, 3, 690_000)
    request = hog.seal(PICKUP + "delivery-request", {"limit": 10, "after": ""})
    with Crowd(node) as crowd:
        for _ in range(150):
            crowd.post(request)
            crowd.socket(frame(request))
        eventually(lambda: crowd.answered() >= 16)
        yield node


@contextmanager
def connections(start):
    node = start(MAX_REQUESTS=16, MAX_SOCKETS=16)
    with Crowd(node) as crowd:
        for _ in range(100):
            crowd.post(b"", missing=1)
        eventually(lambda: crowd.answered(BUSY) >= 20)
        yield node


@contextmanager
def sockets(start):
    node = start(MAX_SOCKETS=100)
    with Crowd(node) as crowd:
        for _ in range(110):
            crowd.socket()
        eventually(lambda: crowd.answered(CLOSE_FRAME) >= 10)
        yield node


@contextmanager
def log(start):
    node = start(EVENTS_MAX_BYTES="16MiB")
    hog = Agent.enrolled(node, **at(HOG))
    for first in range(0, 1000, 100):
        assert hog.post(hog.wrap(hog.did, *map(letter, range(first, first + 100)))).status == 200
    request = hog.seal(PICKUP + "delivery-request", {"limit": 1000, "after": ""})
    with repeating(lambda: hog.post(request).status):
        yield node
        wallet = Agent.enrolled(node, **at(OTHER))
        wallet.receive_mail("logged")
        wallet.ack(batch := wallet.fetch())
    eventually(lambda: len(events(node.nats_url, message=batch[0].id)) >= 3)


def _posted_to(node, url):
    return Agent(node, Identity.generate([url]), **at(HOG))


@contextmanager
def replies(start):
    node = start(OUTBOUND_ALLOW="127.0.0.1")
    with closing(Endpoints()) as shared_host, Crowd(node) as crowd:
        # The hog's endpoint hangs, on the host that another agent has too.
        answer = shared_host.answer
        shared_host.answer = lambda post: HANG if post.path == "/hog" else answer(post)
        ping = _posted_to(node, f"{shared_host.url}/hog").seal("trust-ping/2.0/ping", return_route="none")
        crowd.socket(frame(ping) * 600)
        eventually(lambda: "too many are under way" in node.log)
        shared_host.enrol(node)
        yield node


@contextmanager
def posts(start):
    node = start(OUTBOUND_ALLOW="127.0.0.1")
    hanging = WebServer(lambda post: HANG if b'"label"' in post.body[:20] else 200)
    with closing(hanging), closing(Endpoints()) as healthy:
        hogs = [_posted_to(node, f"{hanging.url}/{number}") for number in range(80)]
        for hog in hogs:
            assert hog.request(MEDIATION + "mediate-request", return_route="none").status == 200
        for hog in hogs:
            hog.receive_mail("never taken", size=20_000)
        eventually(lambda: sum(not post.status for post in hanging.received) >= 48)
        yield node
        other = healthy.enrol(node)
        other.receive_mail("posted", size=20_000)
        eventually(other.taken)


def _phone(node, address, token):
    wallet = Agent.enrolled(node, **at(address))
    info = {"device_token": token, "device_platform": "android"}
    wallet.ask("push-notifications-fcm/1.0/set-device-info", info)
    return wallet


@contextmanager
def pushes(start):
    with tempfile.TemporaryDirectory() as folder, closing(Fcm(Path(folder))) as google:
        node = start(**google.settings)
        with ThreadPoolExecutor(30) as pool:
            hogs = list(pool.map(lambda number: _phone(node, HOG, f"hog-{number}"), range(150)))
        for hog in hogs:
            hog.receive_mail("wakes")
        yield node
        _phone(node, OTHER, "other").receive_mail("wakes")
        eventually(lambda: google.to("other"))


@contextmanager
def lookups(start):
    path = os.pathsep.join([str(Path(__file__).with_name("loopback_web")), os.environ.get("PYTHONPATH", "")])
    node = start(PYTHONPATH=path.rstrip(os.pathsep))

    def from_did_web(host, name):
        did = f"did:web:127.0.0.1%3A{host.getsockname()[1]}:{name}"
        key = PrivateKey.generate("X25519")
        return Agent(node, Identity(did, {f"{did}#key": key})).seal("trust-ping/2.0/ping")

    with ExitStack() as stack:
        silent, others = (stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2))
        crowd = stack.enter_context(Crowd(node))
        for number in range(2 * WEB_MAX_CONCURRENT_FETCHES):
            crowd.post(from_did_web(silent, number))
        eventually(lambda: crowd.answered(BUSY) >= WEB_MAX_CONCURRENT_FETCHES)
        stack.enter_context(Crowd(node, OTHER)).post(from_did_web(others, "other"))
        others.settimeout(30)
        others.accept()[0].close()
        yield node


@contextmanager
def documents(start):
    node = start()

    def from_a_new_did():
        hog = Agent(node, Identity.generate([f"https://hog.invalid/{'x' * 4000}"]), **at(HOG))
        return hog.request(PICKUP + "status-request").status

    with repeating(from_a_new_did):
        yield node
