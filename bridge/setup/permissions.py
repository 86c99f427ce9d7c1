"""The least that each kind of NATS user must be allowed."""

import json
import textwrap
from dataclasses import dataclass

from bridge.link.service import VERBS
from bridge.names import SHARDS, Names

USER_INFO = "$SYS.REQ.USER.INFO"

_READ = ("STREAM.INFO.{}", "STREAM.MSG.GET.{}")
_DELETE = ("STREAM.MSG.DELETE.{}",)
_PURGE = ("STREAM.PURGE.{}",)
_CONSUME = ("CONSUMER.*.{}.>", "CONSUMER.MSG.NEXT.{}.*")
# Consumers also count a follower's copy, and a leader that holds less is asked to step down.
_COMPARE = (*_CONSUME, "STREAM.LEADER.STEPDOWN.{}")


@dataclass(frozen=True, slots=True)
class Permissions:
    publish: list[str]
    subscribe: list[str]
    # Whether the user may send one reply to each request that it receives.
    responses: bool = False


def _api(operations: list[str], domain: str | None) -> list[str]:
    # A server of the domain itself takes the domain out of a subject before it checks; a leaf node does not.
    roots = ["$JS.API", f"$JS.{domain}.API"] if domain else ["$JS.API"]
    return [f"{root}.{operation}" for root in roots for operation in operations]


def _acks(stream: str, consumer: str = "*") -> list[str]:
    # The longer form puts a domain and an account before the stream's name.
    return [f"$JS.ACK.{stream}.{consumer}.>", f"$JS.ACK.*.*.{stream}.{consumer}.>"]


def for_node(names: Names, domain: str | None = None) -> Permissions:
    """`mediator serve` and the operator's commands, once the streams exist."""
    mail = [names.mail_stream(shard) for shard in range(SHARDS)]
    uses = dict.fromkeys(mail, _READ + _DELETE + _PURGE + _COMPARE) | {
        names.stream("STATE"): _READ + _DELETE + _COMPARE,
        names.stream("REGISTRY"): _READ + _DELETE + _COMPARE,
        names.stream("JOURNAL"): _READ + _DELETE + _COMPARE,
        names.stream("EVENTS"): _READ + _DELETE + _PURGE + _COMPARE,
        names.stream("WEBHOOKS"): _READ + _CONSUME,
        names.stream("ATTEMPTS"): _READ + _DELETE,
        names.stream("HANDSHAKES"): _READ + _DELETE,
        names.stream("OUTBOUND"): _READ + _DELETE,
    }
    operations = [operation.format(stream) for stream, used in uses.items() for operation in used]
    acks = [
        ack for stream in (*mail, names.stream("EVENTS"), names.stream("WEBHOOKS")) for ack in _acks(stream)
    ]
    own = [names.subject(">"), f"_INBOX.{names.prefix}.>"]
    discovery = [
        f"$SRV.{verb}{scope}" for verb in VERBS for scope in ("", f".{names.prefix}", f".{names.prefix}.*")
    ]
    return Permissions([*own, USER_INFO, *_api(["INFO", *operations], domain), *acks], own + discovery, True)


def for_agent(names: Names, name: str) -> Permissions:
    """An agent that uses the NATS transport, with the inbox prefix `_INBOX_<name>`."""
    discovery = [f"$SRV.*.{names.prefix}", f"$SRV.*.{names.prefix}.*"]
    return Permissions([names.subject("didcomm"), *discovery], [f"_INBOX_{name}.>"])


def for_reader(names: Names, name: str, domain: str | None = None) -> Permissions:
    """A service that reads the delivery log through the pull consumer `name`, and can touch no other."""
    stream = names.stream("EVENTS")
    operations = [
        f"CONSUMER.*.{stream}.{name}",
        f"CONSUMER.CREATE.{stream}.{name}.>",
        f"CONSUMER.DURABLE.CREATE.{stream}.{name}",
        f"CONSUMER.MSG.NEXT.{stream}.{name}",
    ]
    publish = _api([f"STREAM.INFO.{stream}", *operations], domain) + _acks(stream, name)
    return Permissions(publish, [f"_INBOX_{name}.>"])


def as_configuration(permissions: Permissions) -> str:
    """The `permissions` entry of a user in nats-server's configuration."""
    lines = ["permissions: {"]
    for action, subjects in (("publish", permissions.publish), ("subscribe", permissions.subscribe)):
        listed = textwrap.wrap(
            ", ".join(map(json.dumps, subjects)), 106, break_long_words=False, break_on_hyphens=False
        )
        lines += [f"  {action}: {{ allow: [", *(f"    {line}" for line in listed), "  ] }"]
    if permissions.responses:
        lines.append("  allow_responses: true")
    return "\n".join([*lines, "}"])
