"""`receive` and `drain`: order, concurrency, failures, and mail that cannot be opened."""

import asyncio
import json
from itertools import pairwise

import anyio
import pytest
from wallet_tools import MODES, NEVER, Inbox, junk, mail, receiving, until, until_waiting

from mediator.client import Refused
from mediator.client.live import MAX_WAITING_FRAMES
from mediator.client.receiving import PAGE_SIZE


@MODES
async def test_the_backlog_and_new_mail_arrive_once_in_order(wallet, live):
    alice, bob, inbox = await wallet(enrol=False), await wallet(), Inbox()
    await mail(alice, bob, range(PAGE_SIZE + 5))
    async with receiving(bob, inbox, live=live, interval=NEVER if live else 0.05):
        await mail(alice, bob, range(PAGE_SIZE + 5, 50))
        await until_waiting(bob, 0)
        await mail(alice, bob, [50])
        await until_waiting(bob, 0)
    assert inbox == list(range(51))


@MODES
async def test_nothing_is_acknowledged_before_the_handler_returns(wallet, live):
    bob, entered = await wallet(), anyio.Event()
    await mail(bob, bob, [1, 2])

    async def stuck_on_the_second(letter):
        if letter.message.body["n"] == 2:
            entered.set()
            await anyio.sleep_forever()

    async with receiving(bob, stuck_on_the_second, live=live):
        await entered.wait()
    assert [letter.message.body["n"] for letter in (await bob.fetch()).letters] == [2]


@MODES
async def test_a_failed_letter_is_tried_again_and_holds_up_no_other(wallet, live, caplog):
    bob, attempts = await wallet(), []

    async def fail_twice(letter):
        attempts.append(letter.message.body["n"])
        if attempts[-1] == 1 and attempts.count(1) < 3:
            raise OSError("disk full")

    await mail(bob, bob, [1, 2])
    async with receiving(bob, fail_twice, live=live, interval=0.05):
        await until_waiting(bob, 0)
    assert attempts == [1, 2, 1, 1]
    assert "disk full" in caplog.text


async def test_a_slow_live_handler_misses_nothing(wallet):
    bob, inbox, release = await wallet(), Inbox(), anyio.Event()

    async def slow(letter):
        await inbox(letter)
        if len(inbox) == 2:
            await release.wait()

    async with receiving(bob, slow, interval=NEVER):
        await mail(bob, bob, [0])
        await until_waiting(bob, 0)
        await mail(bob, bob, range(1, 2 * MAX_WAITING_FRAMES))
        release.set()
        await until_waiting(bob, 0)
    assert inbox == list(range(2 * MAX_WAITING_FRAMES))


@pytest.mark.parametrize(("count", "size"), [(PAGE_SIZE + 5, 0), (4, 550_000)], ids=["many", "large"])
async def test_unreadable_mail_blocks_nothing_and_is_kept(wallet, caplog, count, size):
    alice, bob, inbox, filed = await wallet(enrol=False), await wallet(), Inbox(), []
    await junk(alice, bob, count, size)
    await mail(alice, bob, [1, 2])
    assert (await bob.drain(inbox), inbox, (await bob.status()).message_count) == (2, [1, 2], count)
    assert caplog.text.count("cannot be opened") == count

    async def file_away(item):
        filed.append(json.loads(item.envelope)["tag"])

    await bob.drain(inbox, on_unreadable=file_away)
    assert (len(set(filed)), (await bob.status()).message_count) == (count, 0)


@MODES
async def test_mail_behind_a_heap_of_junk_reaches_a_running_wallet(wallet, live):
    alice, bob, inbox = await wallet(enrol=False), await wallet(), Inbox()
    async with receiving(bob, inbox, live=live, interval=0.05):
        for n in range(2):
            await junk(alice, bob, 40)
            await mail(alice, bob, [n])
            await until(lambda n=n: n in inbox)
        await until_waiting(bob, 80)


@MODES
async def test_receiving_without_an_account_is_an_error(wallet, live):
    with pytest.raises(Refused, match="not_enroll") as refusal:
        await (await wallet(enrol=False)).receive(Inbox(), live=live)
    assert ("HTTP" in str(refusal.value)) == (not live)


@pytest.mark.long
async def test_a_letter_behind_900_unreadable_envelopes_takes_a_few_pickups(wallet, start_mediator, pickups):
    node = start_mediator(RATE_LIMIT=0)
    alice, bob, inbox = await wallet(at=node, enrol=False), await wallet(at=node), Inbox()
    await junk(alice, bob, 900)
    await mail(alice, bob, [0])
    assert await bob.drain(inbox) == 1
    assert (sum(pickups), len(pickups) <= 4) == (901, True)
    # More rounds than it takes for the mediator to set mail aside.
    for n in range(1, 10):
        pickups.clear()
        await mail(alice, bob, [n])
        await bob.drain(inbox)
        assert pickups == [1, 0]
    assert (inbox, (await bob.status()).message_count) == (list(range(10)), 900)


async def test_mail_arrives_after_the_junk_in_front_of_it_has_gone(wallet):
    alice, bob, inbox = await wallet(enrol=False), await wallet(), Inbox()
    await junk(alice, bob, 3)
    await bob.drain(inbox)
    await bob.ack((await bob.fetch()).ids[1:])
    await mail(alice, bob, [1])
    assert (await bob.drain(inbox), inbox) == (1, [1])


@MODES
async def test_a_stuck_sender_holds_up_no_other_and_keeps_its_order(wallet, live):
    slow, quick, bob = await wallet(enrol=False), await wallet(enrol=False), await wallet()
    inbox, release, backlog = Inbox(), anyio.Event(), range(2 * PAGE_SIZE)

    async def handle(letter):
        if letter.message.body["n"] == 0:
            await release.wait()
        await inbox(letter)

    await mail(slow, bob, backlog)
    await mail(quick, bob, ["a"])
    async with receiving(bob, handle, live=live, interval=NEVER if live else 0.05, concurrency=2):
        await until_waiting(bob, len(backlog))
        await mail(quick, bob, ["b"])
        await until_waiting(bob, len(backlog))
        assert inbox == ["a", "b"]
        release.set()
        await until_waiting(bob, 0)
    assert inbox == ["a", "b", *backlog]


@pytest.mark.parametrize("concurrency", [1, 3])
async def test_concurrency_is_bounded(wallet, concurrency):
    bob, started, running, most = await wallet(), [], set(), 0
    senders = [await wallet(enrol=False) for _ in range(5)]
    for n, sender in enumerate(senders):
        await mail(sender, bob, [2 * n, 2 * n + 1])

    async def handle(letter):
        nonlocal most
        assert letter.sender not in running
        started.append(letter.message.body["n"])
        running.add(letter.sender)
        most = max(most, len(running))
        await bob.status()
        running.remove(letter.sender)

    assert (await bob.drain(handle, concurrency=concurrency), most) == (10, concurrency)
    assert started[:3] == ([0, 1, 2] if concurrency == 1 else [0, 2, 4])


@pytest.mark.parametrize("how", ["drain", "live"])
async def test_a_letter_that_keeps_failing_backs_off_and_becomes_a_dead_letter(wallet, how):
    alice, carol, bob = await wallet(enrol=False), await wallet(enrol=False), await wallet()
    seen, times = [], []

    async def handle(letter):
        seen.append((letter.message.body["n"], letter.attempt))
        if letter.message.body["n"] == "bad":
            times.append(anyio.current_time())
            raise OSError("no good")

    async def bury(letter, error):
        seen.append((str(error), letter.attempt))

    await mail(alice, bob, ["bad", "later"])
    await mail(carol, bob, ["other"])
    options = {"interval": 0.1, "on_dead_letter": bury, "max_attempts": 4}
    if how == "drain":
        assert await bob.drain(handle, **options) == 2
    else:
        async with receiving(bob, handle, **options):
            await until_waiting(bob, 0)
    retries = [("bad", attempt) for attempt in (2, 3, 4)]
    assert seen == [("bad", 1), ("other", 1), *retries, ("no good", 4), ("later", 1)]
    assert all(b - a >= least for (a, b), least in zip(pairwise(times), (0.08, 0.16, 0.32), strict=True))
    assert (await bob.status()).message_count == 0


async def test_a_letter_stays_queued_if_the_dead_letter_hook_fails_too(wallet):
    bob, attempts = await wallet(), []

    async def fail(letter, error=None):
        attempts.append((letter.attempt, bool(error)))
        raise OSError

    await mail(bob, bob, [1])
    await bob.drain(fail)
    await bob.drain(fail, on_dead_letter=fail, max_attempts=2)
    assert (attempts, (await bob.status()).message_count) == ([(1, False), (2, False), (2, True)], 1)


async def test_a_handler_that_awaits_something_cancelled_has_only_failed(wallet):
    bob, cancelled = await wallet(), asyncio.Future()
    cancelled.cancel()
    await mail(bob, bob, [1, 2])

    async def handle(letter):
        if letter.message.body["n"] == 1:
            await cancelled

    assert (await bob.drain(handle), (await bob.status()).message_count) == (1, 1)


async def test_a_failing_letter_that_has_left_the_mailbox_no_longer_holds_up_its_sender(wallet):
    bob, inbox, failed = await wallet(), Inbox(), []

    async def handle(letter):
        if letter.message.body["n"] == 1:
            failed.append(letter.id)
            raise OSError
        await inbox(letter)

    await mail(bob, bob, [1, 2])
    async with receiving(bob, handle, interval=0.05, on_dead_letter=handle, max_attempts=1000):
        await until(lambda: len(failed) > 1)
        assert inbox == []
        await bob.ack(failed[:1])
        await until_waiting(bob, 0)
    assert inbox == [2]
