"""Limits that a server does not tell of, found by asking for as much as a node would."""

from contextlib import suppress

import nats.errors

from bridge import timing
from bridge.errors import Denied, Rejected, SetupError
from bridge.link.connection import Link
from bridge.link.streams import call

# What one process may need on its connection, whatever the number of wallets.
NODE_SUBSCRIPTIONS = 32


async def check_subscriptions(link: Link) -> None:
    """On a connection of its own, since one that passes the limit is lost."""
    probe = Link(link.options)
    await probe.connect()
    # Connecting has made the first.
    with suppress(nats.errors.Error, OSError):
        for number in range(1, NODE_SUBSCRIPTIONS):
            await probe.client.subscribe(f"_INBOX.{link.names.prefix}.{probe.node}.probe.{number}")
        # Twice, because nats-py's ping can overtake what it has buffered.
        await probe.client.flush(int(timing.REQUEST_SECONDS))
        await probe.client.flush(int(timing.REQUEST_SECONDS))
    complaint = probe.client.last_error
    await probe.client.close()
    if complaint:
        raise SetupError(
            f"A node would lose its connection just after making it: {str(complaint).removeprefix('nats: ')}. "
            f"Allow the user and its account {NODE_SUBSCRIPTIONS} subscriptions on a connection (max_subs)."
        )


async def check_duplicate_window(link: Link, nanoseconds: int, replicas: int) -> None:
    """Asks for a stream that can never be made. The server objects to its window first, and then to its subjects."""
    name = link.names.stream("PROBE")
    config = {
        "name": name,
        "subjects": [link.names.subject("probe")] * 2,
        "duplicate_window": nanoseconds,
        "num_replicas": replicas,
    }
    try:
        await call(link, f"STREAM.CREATE.{name}", config)
    except Denied:
        return  # The administrator who makes the streams will be told.
    except Rejected as error:
        if "duplicates window" in error.description:
            raise SetupError(
                f"The streams need a duplicate_window of {nanoseconds / 1e9:g} s: {error.description}. "
                "Raise duplicate_window in the server's jetstream.limits."
            ) from error
