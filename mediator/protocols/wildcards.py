"""The patterns of Discover Features, in both versions of DIDComm."""


def matches(pattern: str, name: str) -> bool:
    """`*` is the only wildcard. No regular expression is made of a peer's text."""
    first, *others = pattern.split("*")
    if not others or not name.startswith(first):
        return name == pattern
    position = len(first)
    for part in others[:-1]:
        if (found := name.find(part, position)) < 0:
            return False
        position = found + len(part)
    return name[position:].endswith(others[-1])
