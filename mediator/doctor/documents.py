"""Reading a small JSON document from a URL that the operator gave."""

import json
from typing import Any

from mediator.net.http import open_session, request

_SECONDS = 5


async def get_json(url: str) -> Any:
    """Raises `NoAnswer`, or `ValueError` for an answer that is not such a document."""
    async with open_session(None, _SECONDS) as session:
        answer = await request(session, url, headers={"Accept": "application/json"}, max_bytes=2**20)
    if answer.status != 200:
        raise ValueError(f"status {answer.status}")
    return json.loads(answer.body)
