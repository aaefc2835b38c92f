"""Many tenants over two workers and Redis, while clients hang up, upstreams fail and restart, and policies reload.

A long run has a million requests, so the callers are written on bare sockets, and keep eight bytes of each request.
"""

import asyncio
import random
import re
from array import array
from collections import Counter
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import httptools
import msgspec
import numpy
import psutil

from cachewall.state.records import Counts, RequestRecord
from cachewall.state.redis_scripts import PREFIX
from tests.stress.faulty_upstream import LATE, NONCE, USAGE, FaultyUpstream
from tests.support.deployment import ADMIN, Deployment, key_of
from tests.support.engine import Engine
from tests.support.redis import RedisServer
from tests.support.servers import eventually, on_thread

TENANTS, CALLERS = 200, 96
RESTART_EVERY_S, RELOAD_EVERY_S = 3, 1
CANCELLED_SHARE = 0.2
HUNG_AFTER_S = 60

_FIRST_RATE_LIMIT = 10**6  # Each tenant's is this plus its number, so a header shows whose it is.
_RECORDS_PER_PAGE = 10_000
_REQUEST_ID = re.compile(rb"x-request-id: (\w+)")
_RATE_LIMIT = re.compile(rb"x-ratelimit-limit-requests: (\d+)")
_HEAD = b"POST /v1/chat/completions HTTP/1.1\r\nhost: gateway\r\nx-api-key: %s\r\ncontent-length: %d\r\n\r\n"
_BODY = b'{"model": "chat", "messages": [{"role": "user", "content": "%s"}], "stream": %s, "%s": 1}'


@dataclass
class Results:
    counts: Counter = field(default_factory=Counter)
    problems: Counter = field(default_factory=Counter)
    whole: array = field(default_factory=lambda: array("q"))  # a hash of each whole reply's id and tenant
    megabytes: list = field(default_factory=list)  # of both workers, after each tenth
    cpu_ms: dict = field(default_factory=dict)  # for each request, by process


def policy_of(tenant, version=0):
    """Every fourth tenant keeps the hold. Restarts leave little proven, so nearly all of its replies are held."""
    policy = {"limits": {"requests_per_minute": _FIRST_RATE_LIMIT + tenant, "concurrency": 64 + version % 2}}
    if tenant % 4:
        policy["timing"] = "off"
    return policy


class ClientConnection(asyncio.Protocol):
    """Sends one request at a time, and keeps the reply as it came, with its head."""

    def __init__(self):
        self.received = b""
        self._parser = httptools.HttpResponseParser(self)
        self._ending = None

    async def exchange(self, request, patience_s):
        """Return how the request ended: `answered`, `cut off`, or `gave up` once `patience_s` had passed."""
        loop = asyncio.get_running_loop()
        self.received = b""
        self._ending = loop.create_future()
        timer = loop.call_later(patience_s, self._end, "gave up")
        self.transport.write(request)
        ending = await self._ending
        timer.cancel()
        if ending != "answered" or b"connection: close" in self.received:
            self.transport.abort()
        return ending

    def connection_made(self, transport):
        self.transport = transport

    def connection_lost(self, _):
        del self._parser
        self._end("cut off")

    def data_received(self, data):
        self.received += data
        self._parser.feed_data(data)

    def on_message_complete(self):
        self._end("answered")

    def _end(self, ending):
        if self._ending and not self._ending.done():
            self._ending.set_result(ending)


def judge(results, tenant, nonce, ending, received):
    """Count how a request ended, and what is wrong with all that its caller received."""
    problems = results.problems
    head, _, body = received.partition(b"\r\n\r\n")
    status = head[9:12]
    if ending == "answered":
        ending = "whole" if status == b"200" and b'"error"' not in body else "failed cleanly"
    results.counts[ending] += 1

    others = [match for match in NONCE.finditer(received) if match[0] != nonce]
    rate_limit = _RATE_LIMIT.search(head)
    has_anothers_header = rate_limit and int(rate_limit[1]) != _FIRST_RATE_LIMIT + tenant
    if has_anothers_header or any(int(match[1]) != tenant for match in others):
        problems["a reply or a header reached the wrong caller"] += 1
    elif others:  # No client can tell a repeated 200 from the true one, so it can reach its own partition again.
        results.counts["a repeat within its own partition"] += 1
    if LATE in body:
        problems["a late reply was passed on"] += 1
    if b"set-cookie" in head or b"cached_tokens" in body:
        problems["an upstream's header or count came through"] += 1
    if ending in ("hung", "cut off"):
        problems["a request hung or was cut off"] += 1
    if status not in (b"", b"200", b"502", b"503") and not (status == b"408" and b"upstream failed" in body):
        problems["a request was refused"] += 1

    if ending == "whole":
        request_id = _REQUEST_ID.search(head)[1]
        if request_id not in body or not (others or nonce in body):
            problems["a whole reply lacks its nonce or its id"] += 1
        results.whole.append(hash((request_id.decode(), f"t{tenant}")))


async def call_in_turn(address, numbers, rng, results, on_number):
    """Send requests one after another. Those that are cancelled are given up within about the time that one takes."""
    loop = asyncio.get_running_loop()
    keys = [key_of(f"t{tenant}").encode() for tenant in range(TENANTS)]
    connection = None
    usual_s = 0.03
    for number in numbers:
        if connection is None or connection.transport.is_closing():
            _, connection = await loop.create_connection(ClientConnection, address.hostname, address.port)
        tenant = rng.randrange(TENANTS)
        nonce = b"nonce_%d_%d_" % (tenant, number)
        body = _BODY % (nonce, rng.choice([b"true", b"false"]), nonce)
        is_impatient = rng.random() < CANCELLED_SHARE
        patience_s = rng.uniform(0, usual_s) if is_impatient else HUNG_AFTER_S

        started = loop.time()
        ending = await connection.exchange(_HEAD % (keys[tenant], len(body)) + body, patience_s)
        if ending == "gave up":
            ending = "cancelled" if is_impatient else "hung"
        elif not is_impatient:
            usual_s += (loop.time() - started - usual_s) / 10
        judge(results, tenant, nonce, ending, connection.received)
        on_number(number)
    if connection:
        connection.transport.close()


async def drive(gateway, upstreams, workers, requests, seed, results):
    def note_memory(number):
        if (number + 1) % (requests // 10) == 0:
            results.megabytes.append(round(sum(one.memory_info().rss for one in workers) / 1e6))

    async def disturb():
        for turn in range(1, 10**6):
            await asyncio.sleep(RELOAD_EVERY_S)
            gateway.deployment.write_policy(f"t{turn % TENANTS}", **policy_of(turn % TENANTS, turn // TENANTS + 1))
            if turn % RESTART_EVERY_S == 1:
                await upstreams[turn % 2].restart()

    disturbing = asyncio.create_task(disturb())
    address, numbers = urlsplit(gateway.url), iter(range(requests))
    rngs = [random.Random(f"{seed}/{caller}") for caller in range(CALLERS)]
    try:
        await asyncio.gather(*(call_in_turn(address, numbers, rng, results, note_memory) for rng in rngs))
    finally:
        disturbing.cancel()


@asynccontextmanager
async def serving(upstreams):
    """Start the upstreams. Yields their event loop, on which the callers run too."""
    async with AsyncExitStack() as stack:
        for upstream in upstreams:
            await stack.enter_async_context(upstream)
        yield asyncio.get_running_loop()


def check_leaks(workers, redis, results):
    def leaks():
        ends = [one for worker in workers for one in worker.net_connections() if one.raddr]
        connections = [one for one in ends if one.raddr.port != redis.port]
        found = []
        if len(connections) > 8:  # Each worker may be checking each upstream's health, and reading it.
            found.append("a connection leaked")
        if redis.call("KEYS", "*slots:*"):
            found.append("a slot leaked")
        return found

    try:
        eventually(lambda: not leaks(), timeout=15)
    except AssertionError:
        results.problems.update(leaks())
    results.problems["a worker died"] += not all(worker.is_running() for worker in workers)


def check_log(path, results):
    with path.open("rb") as log:
        for line in log:
            results.counts["reloads"] += b'"reloaded"' in line
            results.counts["held"] += b'"held":true' in line
            # The upstreams stall on purpose, so held replies do overrun their deadlines.
            if b'"level":"error"' in line and b'"kind":"overruns"' not in line:
                results.problems[f"the gateway logged an error: {msgspec.json.decode(line)['message']}"] += 1


def stored_records(redis):
    """Yield the ledger's records, which are too many to hold at once."""
    decoder = msgspec.json.Decoder(RequestRecord)
    key = f"{PREFIX}requests"
    for start in range(0, redis.call("ZCARD", key), _RECORDS_PER_PAGE):
        yield from map(decoder.decode, redis.call("ZRANGE", key, start, start + _RECORDS_PER_PAGE - 1))


def check_ledger(deployment, redis, requests, results):
    ids, billed, sums = array("q"), array("q"), {}
    for record in stored_records(redis):
        ids.append(hash(record.id))
        if record.counts.cache_read_tokens >= USAGE["prompt_tokens_details"]["cached_tokens"]:
            billed.append(hash((record.id, record.tenant)))
        sums[record.tenant, "chat"] = record.counts.plus(sums.get((record.tenant, "chat"), Counts()))

    counts = results.counts
    has_each_once = len(numpy.unique(ids)) == len(ids) and requests - counts["cancelled"] <= len(ids) <= requests
    output_tokens = sum(one.output_tokens for one in sums.values())
    wrong = {
        "the ledger's totals are not the sums of its records": sums != deployment.usage(),
        "a request is in the ledger twice, or not at all": not has_each_once,
        "a whole reply is not billed to its tenant": not numpy.isin(results.whole, billed).all(),
        "more is billed than the upstreams answered": (
            output_tokens > USAGE["completion_tokens"] * counts["answered upstream"]
        ),
        "a connection stayed a reply behind": (
            counts["a repeat within its own partition"] > counts["repeated replies"] + counts["stray replies"]
        ),
    }
    counts["in the ledger"] = len(ids)
    results.problems.update(problem for problem, happened in wrong.items() if happened)


def cpu_seconds(processes):
    return {name: sum(sum(one.cpu_times()[:2]) for one in group) for name, group in processes.items()}


def run(folder, requests, seed=0, altered=None, without=()):
    results = Results()
    with ExitStack() as stack:
        redis = stack.enter_context(RedisServer(folder))
        upstreams = [FaultyUpstream(stack.enter_context(Engine()), results, seed + index) for index in range(2)]
        loop = stack.enter_context(on_thread(serving(upstreams)))
        deployment = Deployment(
            folder,
            [upstream.url for upstream in upstreams],
            tenants={f"t{tenant}": policy_of(tenant) for tenant in range(TENANTS)},
            upstream={"timeouts": {"first_byte_seconds": 1}, "retries": 1},
            settings={"state": redis.url, "admin": ADMIN, "ledger": {"keep_requests": requests}},
            without=without,
            quick_hold=True,
        )
        with deployment.serving("--workers", "2", altered=altered) as gateway:
            workers = eventually(lambda: (found := psutil.Process(gateway.process.pid).children())[1:] and found)
            processes = {"workers": workers, "Redis": [psutil.Process(redis.process.pid)], "driver": [psutil.Process()]}
            before = cpu_seconds(processes)
            asyncio.run_coroutine_threadsafe(drive(gateway, upstreams, workers, requests, seed, results), loop).result()
            for name, seconds in cpu_seconds(processes).items():
                results.cpu_ms[name] = round(1000 * (seconds - before[name]) / requests, 3)
            check_leaks(workers, redis, results)
        check_log(gateway.log, results)
        check_ledger(deployment, redis, requests, results)
    results.problems = +results.problems
    return results
