"""The senders and wallets of a run, each in a thread of its own."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

from support.web_server import WebServer

from .history import ABSENT
from .wallets import PAUSE_SECONDS, AgentWithEndpoint, Client, ImplicitWallet, LiveWallet, V1Wallet, Wallet

_SENDERS = 4


class Traffic:
    def __init__(self, nodes, history, seed, cleanup):
        self.history = history
        self._setting = setting = nodes, history, seed
        self.polling = [self.wallet(f"polling-{number}") for number in range(3)]
        self.polling.append(V1Wallet("polling-v1", *setting).enrol())
        # A wallet that enrols with mediation 2.0 has its backlog pushed too.
        self.live = [LiveWallet(f"live-{number}", *setting).enrol("2.0") for number in range(2)]
        implicit = ImplicitWallet("implicit", *setting).enrol()
        endpoint = cleanup.enter_context(closing(WebServer()))
        # Those to which mail must come without their asking.
        self.passive = [*self.live, implicit, AgentWithEndpoint("endpoint", *setting).enrol(endpoint)]
        self.dormant, self.absent, self.probe = map(self.wallet, ("dormant", ABSENT, "probe"))
        self.hoarder = functools.cache(lambda number: self.wallet(f"hoarder-{number}"))

        self._sending = [threading.Lock() for _ in range(_SENDERS)]
        self._stop_sending, self._stop_collecting, end = (threading.Event() for _ in range(3))
        threads = cleanup.enter_context(ThreadPoolExecutor(16))
        self._senders = [threads.submit(self._send, number) for number in range(_SENDERS)]
        self._collectors = [threads.submit(wallet.poll, self._stop_collecting) for wallet in self.polling]
        self._collectors += [threads.submit(wallet.listen, self._stop_collecting) for wallet in self.live]
        # It stays to the end, since its socket must still answer the ping that follows its last message.
        cleanup.callback(_finish, end, [threads.submit(implicit.listen, end)])
        cleanup.callback(self._stop_sending.set)
        cleanup.callback(self._stop_collecting.set)

    def wallet(self, name):
        return Wallet(name, *self._setting).enrol()

    def _send(self, number):
        sender = Client(f"sender-{number}", *self._setting)
        wallets = [*self.polling, *self.passive] * 4 + [self.dormant, self.absent]
        while not self._stop_sending.wait(sender.random.uniform(0, 2 * PAUSE_SECONDS)):
            with self._sending[number]:
                sender.send(sender.random.choice(wallets))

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
