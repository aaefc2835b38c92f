"""Measure what the watch on unexplained hits costs, as a share of the gateway's processor time for a request.

The watch's part is timed in this process, on the calls of real requests, with the store's work included. A request's
whole cost comes from a gateway of its own under `wrk`, as in `gateway_speed`.
"""

import json
import logging
import secrets
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

from benchmarks import gateway_peers as peers
from benchmarks.gateway_speed import CASES, CONTENDERS, Case, chat_body, measure
from benchmarks.machine import describe
from cachewall.dialects.usage import Usage
from cachewall.proxy import plan
from cachewall.proxy.gateway import Gateway
from cachewall.proxy.watching import note_reply, watch_for
from cachewall.telemetry.request_log import Attempt
from tests.support.deployment import Deployment
from tests.support.redis import RedisServer

REQUESTS = 500
SECONDS = 4


async def seconds_of_watching(gateway: Gateway, arguments: list[tuple]) -> float:
    """Return the time for each call, from its sketch to the judgement of a hit on its system text."""
    started = time.perf_counter()
    for request, call, *others in arguments:
        watch, leading_text = watch_for(request, call, *others)
        system_tokens = len(call.request["messages"][0]["content"]) // 4
        usage = Usage(uncached=call.estimated_tokens - system_tokens, cache_read=system_tokens)
        attempt = Attempt("", "", "", "replica", "", ended=time.time(), usage=usage)
        note_reply(gateway, call, gateway.hits.note_sending(watch), leading_text, attempt)
    await gateway.hits.work(is_last=True)
    return (time.perf_counter() - started) / len(arguments)


def watch_ms(case: Case, url: str, folder: Path, *, redis: bool) -> float:
    """Return the watch's time for a request that has its tenant's usual system text, and then only new turns."""
    arguments = []

    def keep_for_later(*given: object) -> tuple[None, None]:
        arguments.append(given)
        return None, None

    with ExitStack() as stack:
        state = stack.enter_context(RedisServer(folder)).url if redis else "state"
        deployment = Deployment(folder, url, settings={"state": state}, without=("hold", "probes"))
        gateway = stack.enter_context(deployment.running())
        body = json.loads(chat_body(case.kilobytes))
        text = body["messages"][1]["content"]
        with patch.object(plan, "watch_for", keep_for_later):
            for _ in range(REQUESTS):
                body["messages"][1]["content"] = secrets.token_hex(8) + text
                gateway.chat(**body).raise_for_status()
        return 1000 * gateway.run(seconds_of_watching(gateway.gateway, arguments))


def main() -> None:
    """Print the share for a small request and a large one, with each store."""
    logging.getLogger("cachewall").setLevel(logging.ERROR)
    print(describe())
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        url = peers.start_upstream(stack, root) + "/whole/v1"
        for name in ("cachewall", "with Redis"):
            for case in CASES[:2]:
                with ExitStack() as running:
                    gateway = CONTENDERS[name].start(running, Path(tempfile.mkdtemp(dir=root)), url)
                    whole_ms = measure(gateway, CONTENDERS[name], case, SECONDS).cpu_ms
                part_ms = watch_ms(case, url, Path(tempfile.mkdtemp(dir=root)), redis=name == "with Redis")
                print(f"{name:11}{case.name:12}{part_ms:7.3f} ms of {whole_ms:.2f}: {part_ms / whole_ms:.1%}")


if __name__ == "__main__":
    main()
