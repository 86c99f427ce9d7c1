"""The senders and wallets of a run, each in a thread of its own."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

from support.waiting import eventually
from support.web_server import WebServer

from .history import ABSENT, HOARDER
from .stranger import Stranger
from .wallets import (
    PATIENCE_SECONDS,
    PAUSE_SECONDS,
    AgentWithEndpoint,
    Client,
    CredoWallet,
    LiveWallet,
    SilentWallet,
    V1Wallet,
    Wallet,
)

_SENDERS, _STRANGERS = 4, 3


class Traffic:
    def __init__(self, system, history, seed, cleanup):
        self.history = history
        self._setting = setting = system.nodes, history, seed
        self.polling = [self.wallet(f"polling-{number}") for number in range(3)]
        self.polling.append(V1Wallet("polling-v1", *setting).enrol())
        self.polling.append(CredoWallet("polling-credo", *setting).enrol())
        # A wallet that enrols with mediation 2.0 has its backlog delivered live too.
        self.live = [LiveWallet(f"live-{number}", *setting).enrol("2.0") for number in range(2)]
        self.implicit = CredoWallet("implicit-credo", *setting).enrol()
        implicit = [self.implicit, SilentWallet("implicit-silent", *setting).enrol()]
        endpoint = cleanup.enter_context(closing(WebServer()))
        # Those to which mail must come without their asking.
        self.passive = [*self.live, *implicit, AgentWithEndpoint("endpoint", *setting).enrol(endpoint)]
        self.dormant, self.absent, self.probe = map(self.wallet, ("dormant", ABSENT, "probe"))
        self.hoarder = functools.cache(lambda number: self.wallet(f"{HOARDER}-{number}"))

        self._sending = [threading.Lock() for _ in range(_SENDERS + _STRANGERS)]
        self._stop_sending, self._stop_collecting, end = (threading.Event() for _ in range(3))
        threads = cleanup.enter_context(ThreadPoolExecutor(24))
        senders = [Client(f"sender-{number}", *setting) for number in range(_SENDERS)]
        strangers = [Stranger(f"stranger-{number}", system, history, seed) for number in range(_STRANGERS)]
        jobs = [(sender.random, functools.partial(self._send, sender)) for sender in senders]
        jobs += [(stranger.random, stranger.replay) for stranger in strangers]
        self._senders = [
            threads.submit(self._repeat, *job, lock) for job, lock in zip(jobs, self._sending, strict=True)
        ]
        self._collectors = [threads.submit(wallet.poll, self._stop_collecting) for wallet in self.polling]
        self._collectors += [threads.submit(wallet.listen, self._stop_collecting) for wallet in self.live]
        # They stay to the end, since each must still answer the ping that follows its last message.
        cleanup.callback(_finish, end, [threads.submit(wallet.listen, end) for wallet in implicit])
        cleanup.callback(self._stop_sending.set)
        cleanup.callback(self._stop_collecting.set)

    def wallet(self, name):
        return Wallet(name, *self._setting).enrol()

    def _send(self, sender):
        sender.send(sender.random.choice([*self.polling, *self.passive] * 4 + [self.dormant, self.absent]))

    def _repeat(self, random, job, lock):
        while not self._stop_sending.wait(random.uniform(0, 2 * PAUSE_SECONDS)):
            with lock:
                job()

    def mail_everyone(self):
        for wallet in (*self.polling, *self.passive, self.dormant, self.absent):
            eventually(lambda wallet=wallet: self.probe.send(wallet), PATIENCE_SECONDS)

    @contextmanager
    def held_back(self):
        """Nothing is sent during the block."""
        with ExitStack() as held:
            for lock in self._sending:
                held.enter_context(lock)
            yield

    def stop_sending(self):
        _finish(self._stop_sending, self._senders)

    def stop_collecting(self):
        _finish(self._stop_collecting, self._collectors)


def _finish(stop, jobs):
    stop.set()
    for job in jobs:
        job.result()
