"""Runs wallets for the tests: one JSON call a line on stdin, one answer a line on stdout."""

import asyncio
import json
import sys
import traceback
from collections import defaultdict

BASIC_MESSAGE = "https://didcomm.org/basicmessage/2.0/message"


async def serve(wallet_class):
    wallets = defaultdict(wallet_class)
    while line := await asyncio.to_thread(sys.stdin.readline):
        request = json.loads(line)
        try:
            answer = {"result": await getattr(wallets[request["wallet"]], request["call"])(**request["args"])}
        except Exception as error:
            traceback.print_exc()
            answer = {"error": repr(error)}
        print(json.dumps(answer), flush=True)
