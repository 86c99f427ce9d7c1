"""The header block of a NATS message. nats-py checks every character of one, at several times the cost."""


def read_headers(block: bytes) -> dict[str, str]:
    """A status from the server, as in `NATS/1.0 404 No Messages`, comes under `Status`."""
    first, *lines = block.decode(errors="replace").split("\r\n")
    headers = {}
    for line in lines[:-2]:
        name, _, value = line.partition(":")
        headers[name] = value.strip()
    if status := first.partition(" ")[2][:3]:
        headers["Status"] = status
    return headers


def write_headers(headers: dict[str, str]) -> bytes | None:
    """None if one holds a line break, which would begin another header."""
    lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
    if not lines.count("\r") == lines.count("\n") == len(headers):
        return None
    return f"NATS/1.0\r\n{lines}\r\n".encode()
