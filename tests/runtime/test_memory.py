import platform
import resource
from pathlib import Path

import pytest

from support.agent import Agent

LETTERS, LETTER_BYTES = 15, 600_000


def page_faults(node):
    return int(Path(f"/proc/{node.process.pid}/stat").read_text().rpartition(")")[2].split()[7])


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is tuned")
def test_large_deliveries_use_the_same_memory_again(start_mediator):
    agent = Agent.enrolled(node := start_mediator())
    agent.receive_mail(*map(str, range(LETTERS + 6)), size=LETTER_BYTES)
    for _ in range(2):
        agent.ack(agent.fetch())
    before = page_faults(node)
    agent.drain()
    assert page_faults(node) - before < LETTERS * LETTER_BYTES / resource.getpagesize()
