"""Many tenants over two workers and Redis, while clients hang up, upstreams fail and restart, and policies reload."""

import asyncio
import json
import random
import re
import threading
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field

import aiohttp
import psutil
import uvloop

from cachewall.cli.times import window_of
from cachewall.cli.usage import read_requests
from cachewall.config.load import load_settings
from tests.support.deployment import ADMIN, Deployment, key_of
from tests.support.engine import Engine
from tests.support.redis import RedisServer
from tests.support.servers import eventually
from tests.support.standin import StandIn, answer, chunk, frame, open_stream

TENANTS, CALLERS = 200, 48
USAGE = {"prompt_tokens": 17, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 8}}
RESTART_EVERY_S, RELOAD_EVERY_S = 3, 1

_NONCE = re.compile(r"nonce_\d+_\d+_")


@dataclass
class Results:
    counts: Counter = field(default_factory=Counter)
    problems: Counter = field(default_factory=Counter)
    whole: dict = field(default_factory=dict)  # the tenant of each request id whose reply arrived whole
    megabytes: list = field(default_factory=list)  # of both workers, after each tenth


class Unreliable:
    """It answers with the request's nonce. Of a hundred requests, six stall, three are reset and three cut short."""

    def __init__(self, results, seed):
        self._results, self._rng, self._salts, self._lock = results, random.Random(seed), {}, threading.Lock()
        self._engine = Engine()  # It is never started, and only answers the gateway's probes.
        self.server = self._start(port=0)

    def _start(self, port):
        server = StandIn(self._handle, port=port)
        server.pages |= self._engine.pages
        return server.__enter__()

    def restart(self):
        with self._lock:
            self.server.stop()
            self.server = self._start(self.server.port)
        self._results.counts["restarts"] += 1

    def stop(self):
        with self._lock:
            self.server.stop()

    async def _handle(self, request, body):
        self.server.seen.clear()
        match = _NONCE.search(json.dumps(body.get("messages")))
        if match is None:
            return await self._engine.handler(request, body)
        nonce, roll = match[0], self._rng.random()
        tenant = nonce.split("_")[1]
        if self._salts.setdefault(body["cache_salt"], tenant) != tenant or "cookie" in request.headers:
            self._results.problems["a request went upstream with another's salt or cookie"] += 1
        await asyncio.sleep(5 if roll < 0.002 else self._rng.uniform(0, 0.2 if roll < 0.06 else 0.004))
        if roll < 0.94:
            self._results.counts["answered upstream"] += 1
            return await answer(request, body, nonce, USAGE)
        if roll < 0.97:
            await open_stream(request, chunk(nonce), frame(chunk(nonce))[:60], headers={"set-cookie": f"a={nonce}"})
        request.transport.abort()
        raise asyncio.CancelledError


def policy_of(tenant, version=0):
    return {"limits": {"requests_per_minute": 10**6 + tenant, "concurrency": 64 + version % 2}}


async def call(session, url, number, rng, results):
    tenant, stream = rng.randrange(TENANTS), rng.random() < 0.5
    nonce, patience_s = f"nonce_{tenant}_{number}_", rng.uniform(0, 0.03) if rng.random() < 0.2 else None
    body = {"model": "chat", "messages": [{"role": "user", "content": nonce}], "stream": stream, nonce: 1}
    text, reply = b"", None
    try:
        async with asyncio.timeout(patience_s or 60):
            async with session.post(url, json=body, headers={"x-api-key": key_of(f"t{tenant}")}) as reply:
                async for piece in reply.content.iter_any():
                    text += piece
        ending = "whole" if reply.status == 200 and b'"error"' not in text else "failed cleanly"
    except TimeoutError:
        ending = "cancelled" if patience_s else "hung"
    except aiohttp.ClientError:
        ending = "cut off"
    results.counts.update([ending, *["to be cancelled"] * bool(patience_s)])
    headers = reply.headers if reply else {}
    found, name = set(_NONCE.findall(f"{text.decode()} {list(headers.values())}")), headers.get("x-request-id")
    wrong = {
        "a reply or a header reached the wrong caller": found - {nonce}
        or headers.get("x-ratelimit-limit-requests") not in (None, str(10**6 + tenant)),
        "an upstream's header or count came through": "set-cookie" in headers or b"cached_tokens" in text,
        "a request hung or was cut off": ending in ("hung", "cut off"),
        "a whole reply lacks its nonce or its id": ending == "whole"
        and not all(one.encode() in text for one in (nonce, name)),
        "a request was refused": reply is not None and reply.status not in (200, 502, 503),
    }
    results.problems.update(problem for problem, happened in wrong.items() if happened)
    if ending == "whole":
        results.whole[name] = f"t{tenant}"


async def drive(gateway, upstreams, workers, requests, seed, results):
    numbers, url = iter(range(requests)), gateway.url + "/v1/chat/completions"

    async def caller(session):
        for number in numbers:
            await call(session, url, number, random.Random(f"{seed}/{number}"), results)
            if (number + 1) % (requests // 10) == 0:
                results.megabytes.append(round(sum(one.memory_info().rss for one in workers) / 1e6))

    async def disturb():
        for turn in range(1, 10**6):
            await asyncio.sleep(RELOAD_EVERY_S)
            gateway.deployment.write_policy(f"t{turn % TENANTS}", **policy_of(turn % TENANTS, turn // TENANTS + 1))
            if turn % RESTART_EVERY_S == 1:
                await asyncio.to_thread(upstreams[turn % 2].restart)

    disturbing = asyncio.create_task(disturb())
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(caller(session) for _ in range(CALLERS)))
    disturbing.cancel()


def check_ledger(deployment, requests, results):
    records = asyncio.run(read_requests(load_settings(deployment.path), window_of(None, None)))
    by_id, sums = {record.id: record for record in records}, {}
    for record in records:
        sums[record.tenant, "chat"] = (
            record.counts.plus(sums[key]) if (key := (record.tenant, "chat")) in sums else record.counts
        )
    billed = [by_id.get(name) for name in results.whole]
    wrong = {
        "the ledger's totals are not the sums of its records": sums != deployment.usage(),
        "a request is in the ledger twice, or not at all": len(by_id) != len(records)
        or not requests - results.counts["cancelled"] <= len(records) <= requests,
        "a whole reply is not billed to its tenant": not all(
            record and record.tenant == tenant and record.counts.cache_read_tokens >= 8
            for record, tenant in zip(billed, results.whole.values(), strict=True)
        ),
        "more is billed than the upstreams answered": sum(one.output_tokens for one in sums.values())
        > 3 * results.counts["answered upstream"],
    }
    results.counts["in the ledger"] = len(records)
    results.problems.update(problem for problem, happened in wrong.items() if happened)


def run(folder, requests, seed=0, altered=None, without=()):
    results = Results()
    with ExitStack() as stack:
        redis, upstreams = stack.enter_context(RedisServer(folder)), [Unreliable(results, seed + i) for i in range(2)]
        for upstream in upstreams:
            stack.callback(upstream.stop)
        deployment = Deployment(
            folder,
            [upstream.server.url for upstream in upstreams],
            tenants={f"t{tenant}": policy_of(tenant) for tenant in range(TENANTS)},
            upstream={"timeouts": {"first_byte_seconds": 1}, "retries": 1},
            settings={"state": redis.url, "admin": ADMIN},
            without=without,
        )
        with deployment.serving("--workers", "2", altered=altered) as gateway:
            workers = eventually(lambda: (found := psutil.Process(gateway.process.pid).children())[1:] and found)
            uvloop.run(drive(gateway, upstreams, workers, requests, seed, results))

            def leaks():
                ends = [one for worker in workers for one in worker.net_connections() if one.raddr]
                connections = [one for one in ends if one.raddr.port != redis.port]
                # Each worker keeps one for the health checks of each upstream, and one for its readings.
                return ["a connection leaked"] * (len(connections) > 8) + ["a slot leaked"] * bool(
                    redis.call("KEYS", "*slots:*")
                )

            try:
                eventually(lambda: not leaks(), timeout=15)
            except AssertionError:
                results.problems.update(leaks())
            results.problems["a worker died"] += not all(worker.is_running() for worker in workers)
        log = gateway.log.read_text()
        results.counts["reloads"] = log.count("reloaded")
        results.counts["held"] = log.count('"held":true')
        errors = [line for line in log.splitlines() if '"level":"error"' in line]
        # The upstreams stall on purpose, so held replies do overrun their deadlines.
        results.problems["the gateway logged an error"] += sum('"kind":"overruns"' not in line for line in errors)
        check_ledger(deployment, requests, results)
    results.problems = +results.problems
    return results
