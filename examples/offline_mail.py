"""Send a message to a wallet that is offline, and collect it later.

python examples/offline_mail.py http://127.0.0.1:8080
"""

import asyncio
import sys

from mediator.client import Letter, Wallet


async def show(letter: Letter) -> None:
    print("Bob reads:", repr(letter.message.body["content"]))


async def main(url: str) -> None:
    async with Wallet(url, "bob.json") as bob:
        address = await bob.enrol()

    async with Wallet(url) as alice:
        await alice.send(address, {"content": "Hello, Bob"})

    async with Wallet(url, "bob.json") as bob:
        await bob.drain(show)
        print("Still waiting:", (await bob.status()).message_count)


asyncio.run(main(sys.argv[1]))
