"""The faults. Each is in force during its block, and undone when the block ends."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from support.proxy import Proxy

from .traffic import Wallet

_STREAMS = [*(f"MAIL_{shard}" for shard in range(8)), "REGISTRY", "JOURNAL", "EVENTS", "STATE"]


def _some_leader(system, random):
    return system.cluster.leader(f"mediator_{random.choice(_STREAMS)}")


@contextmanager
def _killed(*victims):
    for victim in victims:
        victim.process.kill()
    for victim in victims:
        victim.process.wait()
    yield
    for victim in victims:
        victim.start()


@contextmanager
def paused(victim):
    victim.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        victim.process.send_signal(signal.SIGCONT)


@contextmanager
def broken(proxies, how):
    for proxy in proxies:
        how(proxy)
    try:
        yield
    finally:
        for proxy in proxies:
            proxy.heal()


def kill_node(system, traffic, random):
    return _killed(random.choice(system.nodes))


def pause_node(system, traffic, random):
    return paused(random.choice(system.nodes))


def kill_leader(system, traffic, random):
    return _killed(_some_leader(system, random))


def pause_leader(system, traffic, random):
    return paused(_some_leader(system, random))


def isolate_leader(system, traffic, random):
    """The server loses the other two, and keeps its clients."""
    routes = system.cluster.routes_of(_some_leader(system, random))
    return broken(routes, random.choice((Proxy.cut, Proxy.blackhole)))


def cut_link(system, traffic, random):
    return broken(system.links[random.choice(system.nodes)], Proxy.cut)


def blackhole_link(system, traffic, random):
    return broken(system.links[random.choice(system.nodes)], Proxy.blackhole)


def stop_nats(system, traffic, random):
    return _killed(*system.cluster.servers)


@contextmanager
def fill_store(system, traffic, random):
    """Each of many wallets is sent the largest message that still fits, and collects it when the block ends."""

    def fill(wallet):
        return any(wallet.send(wallet, size, tries=1) for size in (300_000, 100_000, 25_000))

    with ThreadPoolExecutor(8) as threads:
        if not traffic.hoarders:
            traffic.hoarders += threads.map(traffic.wallet, (f"hoarder-{number}" for number in range(48)))
        list(threads.map(fill, traffic.hoarders))
        yield
        list(threads.map(Wallet.drain, traffic.hoarders))


# With the least and the most seconds for which each is held. JetStream elects a leader after 4 to 9 s of silence.
KINDS = {
    kill_node: (0, 6),
    pause_node: (2, 12),
    kill_leader: (1, 12),
    pause_leader: (5, 15),
    isolate_leader: (8, 20),
    cut_link: (0, 6),
    blackhole_link: (2, 10),
    stop_nats: (0, 5),
    fill_store: (1, 5),
}
