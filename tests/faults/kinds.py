"""The faults. Each is in force during its block, and undone when the block ends."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from bridge.log.record import sequence_of, shard_of_message
from support import stepped_server
from support.jetstream import events, mail_streams
from support.proxy import Proxy
from support.waiting import eventually

from . import disks, replicas
from .system import Machine, MachineThatDoesNotSync, MachineWithDisk, System
from .wallets import PATIENCE_SECONDS, Wallet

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
        hoarders = list(threads.map(traffic.hoarder, range(48)))
        list(threads.map(fill, hoarders))
        yield
        list(threads.map(Wallet.drain, hoarders))


@contextmanager
def wrong_clock(system, traffic, random):
    """One node is 15 days ahead and the other as far behind, and then the other way round."""
    for days in (15, -15):
        for clock, sign in zip(system.clocks, (1, -1), strict=True):
            clock.shift(sign * days * 86_400)
        if days > 0:
            time.sleep(2)
    yield
    for clock in system.clocks:
        clock.shift(0)


@contextmanager
def step_server_clock(system, traffic, random):
    """A server that leads the journal and one more stream is 15 days ahead."""

    def doubts():
        return sum(node.log.count("expiry is paused") for node in system.nodes)

    # A server applies `max_age` two seconds after a stream's first message since it started, and no node can stop it.
    traffic.mail_everyone()
    checked = time.monotonic() + 4
    for role in ("JOURNAL", random.choice(_STREAMS)):
        replicas.make_leader(system.stepped, f"mediator_{role}")
    time.sleep(max(0, checked - time.monotonic()))
    before = doubts()
    system.stepped.clock.step(15 * 86_400)

    def is_noticed():
        if doubts() == before:
            # A server that has just woken from a pause may have claimed to lead when it no longer did.
            replicas.make_leader(system.stepped, "mediator_JOURNAL")
        return doubts() > before

    eventually(is_noticed, PATIENCE_SECONDS, 0.5)
    yield
    system.stepped.clock.step(0)


@contextmanager
def damage_leader(system, traffic, random):
    """A wallet collects and acknowledges under a leader that lacks some of its mail. The runbook's cure follows."""
    wallet, server = traffic.hoarder(0), random.choice(system.cluster.servers)
    wallet.receive(30)
    stream = f"mediator_MAIL_{shard_of_message(wallet.agent.fetch(1)[0].id)}"
    with traffic.history.short_leader():
        server.stop()
        how = random.choice((disks.truncate, disks.flip_bit, disks.delete))
        replicas.damage(server, stream, how, -random.randint(5, 15))
        server.start()
        wallet.receive(5)
        replicas.make_leader(server, stream)
        wallet.drain()
        yield
        replicas.cure(server, [f"mediator_{role}" for role in _STREAMS])
    wallet.drain()


@contextmanager
def fill_disk(system, traffic, random):
    """Another program takes the last byte. A wallet must be able to collect meanwhile."""
    wallet = traffic.hoarder(0)
    wallet.receive(30)
    system.disk.fill()
    yield
    wallet.drain()
    system.disk.free()


@contextmanager
def cut_power(system, traffic, random):
    traffic.dormant.receive(30)
    system.disk.cut_power()
    system.kill()
    yield
    system.disk.restore_power()
    system.start()


@contextmanager
def cut_power_after_setting_up(system, traffic, random):
    """Streams and accounts reach the disk first, so that there is a store to come back to."""
    system.disk.sync()
    with cut_power(system, traffic, random):
        yield


def _all_mail_is_logged(url):
    logged = [event["data"]["message"] for event in events(url, "delivery.accepted")]
    logged = {(f"mediator_MAIL_{shard_of_message(key)}", sequence_of(key)) for key in logged}
    newest = [(stream["config"]["name"], stream["state"]["last_seq"]) for stream in mail_streams(url)]
    return all(last in logged for last in newest if last[1])


@contextmanager
def _damaged(system, traffic, random, damage):
    """Hits the newest block of the dormant wallet's shard, after a crash or a clean stop."""
    traffic.dormant.receive(30)
    # Asked past the history, in which mail that has been delivered once is not missed later.
    shard = shard_of_message(traffic.dormant.agent.fetch(1)[0].id)
    with traffic.held_back():
        # Mail that the log has not heard of can vanish without a trace. So the log is given time to hear of all.
        eventually(lambda: _all_mail_is_logged(system.nats_url), PATIENCE_SECONDS, 0.2)
        random.choice((system.kill, system.node.stop))()
    block = disks.blocks(system.store, f"mediator_MAIL_{shard}")[-1]
    # Past the message's sequence number: with that one too high, nats-server may never finish starting.
    damage(block, random.choice(disks.message_offsets(block)[-15:]) + 100)
    yield
    system.start()


def truncate_block(system, traffic, random):
    return _damaged(system, traffic, random, disks.truncate)


def flip_bit(system, traffic, random):
    return _damaged(system, traffic, random, disks.flip_bit)


def delete_block(system, traffic, random):
    return _damaged(system, traffic, random, disks.delete)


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
    wrong_clock: (2, 10),
    step_server_clock: (6, 15),
    damage_leader: (3, 10),
    fill_disk: (2, 10),
    cut_power: (0, 2),
    cut_power_after_setting_up: (0, 0),
    truncate_block: (0, 1),
    flip_bit: (0, 1),
    delete_block: (0, 1),
}
DAMAGE = (truncate_block, flip_bit, delete_block)
_OF_A_CLUSTER = tuple(
    kind
    for kind in tuple(KINDS)[: tuple(KINDS).index(fill_disk)]
    if kind is not step_server_clock or stepped_server.is_installed()
)

# What each scene starts, and the faults that can happen to it.
SCENES = {
    "cluster": (System, _OF_A_CLUSTER),
    "disk": (MachineWithDisk, (fill_disk, cut_power)),
    "damage": (Machine, DAMAGE),
    "control": (MachineThatDoesNotSync, (cut_power_after_setting_up,)),
}
