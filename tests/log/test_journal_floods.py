"""Pickup has no rate, and still cannot fill the journal."""

from bridge.log.journal import decode_notes
from bridge.log.record import Entry
from support.mail_tools import enrol
from support.site import until


def entries(mailbox, sequences):
    return [Entry(f"{seq:032x}", mailbox, seq, 1.0, 2.0, 10, "", "", None) for seq in sequences]


async def test_a_flood_of_redeliveries_is_cut_short_and_first_deliveries_are_not(site, server):
    async with site.store(server.url) as store:
        hog, other = (await enrol(store)).mailbox, (await enrol(store, "did:example:carol")).mailbox
        journal, notes, read_through = store.journal, [], 0
        for _ in range(200):
            journal.delivered(hog, entries(hog, range(1, 1001)), live=False)
        journal.delivered(other, entries(other, range(1, 1001)), live=False)
        journal.delivered(other, entries(other, range(1, 1003)), live=False)

        async def all_noted():
            nonlocal read_through
            while stored := await journal.stream.at(read_through + 1):
                notes.extend(note for note in decode_notes(stored.data, print) if note.what == "delivered")
                read_through += 1
            return len(notes) == 202

        await until(all_noted)
    assert sum(len(note.messages) for note in notes if note.mailbox == hog) < 30_000
    first, again = ([int(brief[0], 16) for brief in note.messages] for note in notes[200:])
    assert first == list(range(1, 1001))
    assert {1, 1001, 1002} <= set(again)
