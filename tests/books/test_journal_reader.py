import shutil
import time
from contextlib import closing

import pytest

from bridge.books.index.database import Index
from bridge.books.journal_reader import JournalReader
from support.books_tools import reconnected

pytestmark = pytest.mark.anyio


async def test_a_note_under_the_sequence_of_a_failed_write_is_read(site, tmp_path):
    """A write that fails uses up a sequence, which the server gives out again after its restart."""
    server = site.server()
    async with site.store(server.url) as store:
        stream, subject = store.journal.stream, store.journal.subject
        await stream.append(subject, b"before")
        shutil.copytree(server.store_dir, tmp_path / "on disk")
        await stream.delete(unwritten := await stream.append(subject, b"fails"))
        with closing(Index(time.time, "")) as index:
            reader = JournalReader(store.journal, index, 0)
            assert [data for _, data in await reader.read(unwritten)] == [b"before"]
            assert await reader.read(unwritten) == []

            server.kill()
            shutil.rmtree(server.store_dir)
            shutil.copytree(tmp_path / "on disk", server.store_dir)
            server.start()
            await reconnected(store)
            await stream.append(subject, b"an ack")
            assert await reader.read(await reader.end()) == [(unwritten, b"an ack")]
