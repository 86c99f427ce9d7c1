"""The three ways in which a node follows the store and the other nodes, through outages and restores."""

import shutil

import anyio
import msgspec
import pytest

from bridge.concurrency import background
from bridge.errors import Unavailable
from bridge.link.broadcast import Broadcast, Words
from bridge.link.duty import Deposed, Duty
from bridge.link.streams import Stream
from bridge.link.tail import Tail, WentBack
from support.site import until

pytestmark = pytest.mark.anyio


class Progress(msgspec.Struct):
    holder: str = ""
    done: int = 0


async def restart(server, link, meanwhile=lambda: None):
    session = link.session
    await anyio.to_thread.run_sync(server.stop)
    meanwhile()
    await anyio.to_thread.run_sync(server.start)

    async def reconnected():
        return link.connected and link.session > session

    await until(reconnected)


async def test_a_tail_tells_of_an_outage_and_of_a_stream_that_went_back(site, server, tmp_path):
    async with site.store(server.url) as store:
        link, breaks = store.link, []
        stream = Stream(link, link.names.stream("OUTBOUND"))
        tail = Tail(stream, link.names.subject("outbound", ">"), on_break=lambda: breaks.append(True))

        async def write(*texts):
            for text in texts:
                await stream.append(link.names.subject("outbound", "test", text), text.encode())

        async def read():
            return [stored.data.decode() async for page in tail.pages(2) for stored in page]

        def restore():
            shutil.rmtree(server.store_dir)
            shutil.copytree(tmp_path / "copy", server.store_dir)

        await write("a", "b", "c")
        assert (await read(), breaks) == (["a", "b", "c"], [])
        await restart(server, link, lambda: shutil.copytree(server.store_dir, tmp_path / "copy"))
        await write("d", "e")
        assert (await read(), breaks) == (["d", "e"], [True])
        await restart(server, link, restore)
        with pytest.raises(WentBack):
            await tail.read(10)
        await write("f")
        assert (tail.position, await read()) == (3, ["f"])


async def test_a_follower_is_given_again_what_it_could_not_take(site, server):
    async with site.store(server.url) as store:
        stream, subject = Stream(store.link, store.link.names.stream("OUTBOUND")), "mediator.outbound.test.a"
        end, given = await stream.append(subject, b"a"), []

        async def take(batch):
            given.extend(stored.data for stored in batch)
            if len(given) == 1:
                raise Unavailable("not now")

        await Tail(stream, subject).follow(take, 10, "testing", until=end)
        assert given == [b"a", b"a"]


async def test_every_listener_hears_a_broadcast_and_is_told_of_an_outage(site, server):
    async with site.link(server.url) as link:
        news, heard = Broadcast(link, Words, "news"), []

        async def tell(word, count):
            async def all_heard():
                return heard.count([word]) == count

            await news.tell([word])
            await until(all_heard)

        async with news.listening(heard.append, missed=lambda: heard.append("missed")):
            async with news.listening(heard.append):
                await tell("first", 2)
            await restart(server, link)
            await tell("second", 1)
        assert heard == [["first"], ["first"], "missed", ["second"]]


async def test_a_duty_that_is_given_up_passes_on_with_its_progress(site, server):
    async with site.store(server.url) as one, site.link(server.url) as other:
        first, second = Duty(one.link, "test", Progress), Duty(other, "test", Progress)
        async with first.held() as progress:
            await first.save(msgspec.structs.replace(progress, done=7))
        async with second.held() as progress:
            await second.until_alone()
            second.check()
            assert progress.done == 7
            with pytest.raises(Unavailable):
                first.check()
            with pytest.raises(Deposed):
                await first.save(progress)


async def test_two_nodes_never_both_trust_a_duty_when_its_holder_only_seems_gone(site):
    """Where the routes between servers break, nobody seems to listen for pings, though the holder lives."""
    deaf = {"subscribe": {"deny": ["mediator.node.>"]}}
    users = [{"user": "deaf", "password": "x", "permissions": deaf}, {"user": "other", "password": "x"}]
    server = site.server(authorization={"users": users})
    as_deaf, as_other = ({"nats_user": user["user"], "nats_password": "x"} for user in users)
    async with site.store(server.url, **as_other) as store, site.link(server.url, **as_deaf) as cut_off:
        first, second, holding = (
            Duty(cut_off, "test", Progress),
            Duty(store.link, "test", Progress),
            anyio.Event(),
        )

        async def hold():
            async with first.held():
                await first.until_alone()
                holding.set()
                await anyio.sleep_forever()

        async def hold_until_deposed():
            with pytest.raises(Deposed):
                await hold()

        async with background(hold_until_deposed):
            await holding.wait()
            first.check()
            async with second.held():
                await second.until_alone()
                with pytest.raises(Unavailable):
                    first.check()
