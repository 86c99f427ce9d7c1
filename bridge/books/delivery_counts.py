"""Counts of repeated deliveries, kept in the checkpoint because the log tells only of the first few.

A wallet that acknowledges nothing gets the same messages each time, so a mailbox's counts form a few runs.
"""

from itertools import groupby

from bridge.books.index.database import Index

# The first and last id of neighbouring messages, cut to their shard and sequence, and their count.
Run = tuple[str, str, int]

# These keep the checkpoint under about 60 kB. Beyond them, only the node's cache and the log know the counts.
_RUNS = 1200
_RUNS_OF_MAILBOX = 40


def record(index: Index, runs: dict[str, list[Run]]) -> None:
    """Brings `runs` up to date for the mailboxes whose counts have changed."""
    if not index.mail.recounted:
        return
    room = _RUNS - sum(map(len, runs.values()))
    query = "SELECT substr(id, 1, 12), deliveries FROM messages WHERE mailbox = ? ORDER BY id"
    while index.mail.recounted:
        mailbox = index.mail.recounted.pop()
        room += len(runs.pop(mailbox, ()))
        found: list[Run] = []
        for count, group in groupby(index.db.execute(query, (mailbox,)) if room else (), lambda row: row[1]):
            if count > 1 and len(found) < min(room, _RUNS_OF_MAILBOX):
                ids = [start for start, _ in group]
                found.append((ids[0], ids[-1], count))
        if found:
            runs[mailbox] = found
            room -= len(found)
    index.mail.repeated = set(runs)


def restore(index: Index, runs: dict[str, list[Run]]) -> None:
    for mailbox, of_mailbox in runs.items():
        for first, last, count in of_mailbox:
            index.mail.raise_deliveries(mailbox, first, f"{last}g", count)
    index.mail.recounted.update(runs)
