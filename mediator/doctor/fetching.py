"""Reading a small JSON document from an address that the operator gave."""

from typing import Any

import aiohttp

_SECONDS = 5


async def get_json(url: str) -> Any:
    timeout = aiohttp.ClientTimeout(total=_SECONDS)
    async with (
        aiohttp.ClientSession(timeout=timeout, headers={"accept": "application/json"}) as session,
        session.get(url, allow_redirects=False) as response,
    ):
        if response.status != 200:
            raise ValueError(f"status {response.status}")
        return await response.json(content_type=None)
