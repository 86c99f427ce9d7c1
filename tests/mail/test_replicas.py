"""A real follower cannot be made to lag on cue, so these tell the check what one would have delivered."""

from types import SimpleNamespace

import pytest
from mail_tools import enrol, offer

from bridge.mail import replicas


@pytest.mark.parametrize("settled", [False, True])
async def test_a_batch_passes_only_if_it_is_the_leaders_oldest_mail(site, server, monkeypatch, settled):
    monkeypatch.setattr(replicas, "_APPLIED_SECONDS", -60 if settled else 60)
    async with site.store(server.url) as store:
        bob, mailboxes = await enrol(store), store.mailboxes
        for _ in range(6):
            await offer(store, bob)
        mail = await mailboxes.listing(bob.mailbox)
        await store.pickup.acknowledge(bob.mailbox, [mail[1].id])
        state = await mailboxes.stream(bob.mailbox).state(mailboxes.subject(bob.mailbox))
        state.leader, state.up_to_date, mailboxes.replicated = "leader", ("current",), True

        async def passes(delivered, pending, on):
            consumer = SimpleNamespace(pending=pending, server=on)
            return await replicas.leader_agrees(mailboxes, state, consumer, [mail[n] for n in delivered])

        assert await passes([0, 2, 3], 2, "current")
        assert await passes([0, 2, 3, 4, 5], 0, "behind")
        assert await passes([0, 2], 1, "behind"), "it only lacks new mail"
        assert not await passes([0, 1, 2], 3, "current"), "it missed a deletion"
        assert not await passes([0, 1, 2], 2, "behind"), "it missed a deletion and a message"
        assert not await passes([0, 3], 2, "current"), "it has lost a message"
        if not settled:
            assert not await passes([0, 1, 2], 2, "current"), "it holds both, and has applied neither"
