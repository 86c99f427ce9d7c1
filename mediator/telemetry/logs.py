"""Log lines that cannot carry a peer's text."""

import logging
import traceback

_OURS = ("bridge", "mediator")


def safe_message(record: logging.LogRecord) -> str:
    """Our own calls pass only safe arguments. Of a library's, the template is kept; of an exception, where it arose."""
    if record.name.partition(".")[0] in _OURS:
        text = record.getMessage()
    elif record.args:
        text = str(record.msg).partition("\n")[0]
    else:
        # It may be filled in already: asyncio's messages quote the arguments of a callback that failed.
        text = f"a message from {record.filename}:{record.lineno}"
    if record.exc_info and (error := record.exc_info[1]):
        frames = traceback.extract_tb(error.__traceback__)[-8:]
        places = " > ".join(f"{frame.filename.rpartition('/')[2]}:{frame.lineno}" for frame in frames)
        text += f" ({type(error).__name__} at {places})"
    return "".join(character if character.isprintable() else " " for character in text)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"{self.formatTime(record)} {record.levelname.lower()} {record.name}: {safe_message(record)}"


def configure_logging(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    # Libraries log frames and paths below this level.
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    # Any client can make uvicorn warn of a bad request.
    logging.getLogger("uvicorn").setLevel(logging.ERROR)
    for name in _OURS:
        logging.getLogger(name).setLevel(level.upper())
