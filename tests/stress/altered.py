"""`cachewall` with something changed from outside: `python -m tests.stress.altered CHANGE ARGUMENTS...`."""

import asyncio
import sys

import aiohttp

from cachewall.cli.main import main
from cachewall_wire import body, connection


def impatient():
    connection.HEAD_TIMEOUT_S = body.BODY_TIMEOUT_S = connection.SEND_TIMEOUT_S = 3


def broken_pool():
    """The connection of a cancelled request goes back with its reply still to come, as redis-py's did in 2023."""
    request, left = aiohttp.ClientSession.request, {True: [], False: []}

    async def pooled(self, method, url, **options):
        if not url.endswith("/completions"):
            return await request(self, method, url, **options)
        same_kind = left[b'"stream":true' in options["data"]]
        pending = same_kind.pop() if same_kind else asyncio.ensure_future(request(self, method, url, **options))
        try:
            return await asyncio.shield(pending)
        except asyncio.CancelledError:
            same_kind.append(pending)
            raise

    aiohttp.ClientSession.request = pooled


if __name__ == "__main__":
    {"impatient": impatient, "broken-pool": broken_pool}[sys.argv.pop(1)]()
    main()
