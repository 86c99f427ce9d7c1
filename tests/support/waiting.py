import time
from contextlib import nullcontext, suppress


def eventually(condition, seconds=30, every=0.05):
    """Returns the first true result of `condition`."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still {result!r} after {seconds} s"
        time.sleep(every)
    return result


def until_closed(connection, *, or_reset=False):
    """All that a socket still receives. A reset is an error, unless it is allowed."""
    received = b""
    with suppress(ConnectionResetError) if or_reset else nullcontext():
        while chunk := connection.recv(4096):
            received += chunk
    return received
