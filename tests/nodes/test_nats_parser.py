"""The node's parser gives what nats-py's gives, wherever the network cuts the stream."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from nats.errors import ProtocolError
from nats.protocol.parser import Parser

from bridge.link.parser import MessageParser

HEADERS = b"NATS/1.0\r\nName: value\r\n\r\n"


class Heard(list):
    """Stands where the client would, and notes what the parser tells it."""

    async def _process_msg(self, sid, subject, reply, payload, headers):
        self.append((sid, bytes(subject), bytes(reply), payload, headers or b""))

    async def _process_ping(self):
        self.append("ping")

    async def _process_info(self, info):
        self.append(info)


def frame(reply, headers, payload):
    sizes = b"%d %d" % (len(headers), len(headers + payload)) if headers else b"%d" % len(payload)
    return b"%sMSG a.b 7 %s%s\r\n%s%s\r\n" % (b"H" * bool(headers), reply, sizes, headers, payload)


def parsed(parser, pieces):
    for piece in pieces:
        # Nothing here waits, so one step runs it to its end.
        with pytest.raises(StopIteration):
            parser.parse(piece).send(None)
    return parser.nc


PAYLOADS = st.binary(max_size=40) | st.sampled_from([b"\r\n", b"MSG a.b 7 1\r\nx\r\n", b"PING\r\n"])
MESSAGES = st.builds(
    frame, st.sampled_from([b"", b"reply.1 ", b"12 "]), st.sampled_from([b"", HEADERS]), PAYLOADS
)
FRAMES = st.lists(
    MESSAGES | st.sampled_from([b"PING\r\n", b'INFO {"max_payload":1} \r\n']), min_size=1, max_size=6
)


@given(FRAMES, st.integers(1, 300))
def test_any_cut_gives_the_same(frames, size):
    data = b"".join(frames)
    heard = parsed(MessageParser(Heard()), [data[at : at + size] for at in range(0, len(data), size)])
    assert len(heard) == len(frames)
    assert heard == parsed(Parser(Heard()), [data])


def test_a_taker_gets_its_messages_in_place_of_the_client():
    parser, taken = MessageParser(Heard()), []
    parser.takers[7] = taken.append
    assert parsed(parser, [frame(b"reply.1 ", HEADERS, b"one") + frame(b"", b"", b"two")]) == []
    assert [(msg.subject, msg.reply, msg.headers, msg.data) for msg in taken] == [
        ("a.b", "reply.1", {"Name": "value"}, b"one"),
        ("a.b", "", None, b"two"),
    ]


@pytest.mark.parametrize(
    "line", [b"MSG\r\n", b"MSG a.b seven 1\r\n", b"MSG a.b 7 -30\r\n", b"HTTP/1.1 400\r\n"]
)
def test_what_is_not_nats_is_a_protocol_error(line):
    with pytest.raises(ProtocolError):
        parsed(MessageParser(Heard()), [line])
