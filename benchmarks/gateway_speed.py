"""Compare the gateway's speed with that of Portkey, LiteLLM, vLLM's router and a plain nginx proxy.

`wrk` sends the load, and nginx is the upstream. The gateways take turns within each round, and a figure is the median
over the rounds. The contenders "from Messages" and "from Responses" are cachewall translating those dialects to chat.
"""

import argparse
import json
import os
import socket
import statistics
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import httpx

from benchmarks import gateway_peers as peers
from benchmarks.machine import allow_many_connections, describe
from benchmarks.wrk import Request, send_load
from tests.support.requests import PATHS

CHAT_PATH = "/v1/chat/completions"
SENTENCE = 'The keeper counted the ships that passed, and wrote "all is well" in the log.\n'
MAX_LARGE_REQUESTS = 200  # `wrk` keeps a whole request in memory for each tenant that it calls.


class Case(NamedTuple):
    """One sort of request, and the figure by which gateways are compared on it."""

    name: str
    kilobytes: int
    stream: bool
    connections: int
    compared_by: Literal["rate", "cpu"]
    recorded: peers.Recorded | None = None  # sent in place of a made-up conversation

    @property
    def location(self) -> str:
        """The upstream's path for this case's replies."""
        if self.recorded:
            return "recorded"
        return "stream" if self.stream else "whole"


class Contender(NamedTuple):
    """One gateway in one configuration."""

    start: Callable[[ExitStack, Path, str], peers.RunningServer]
    tenants: int = 2
    dialect: str = "chat"  # of its clients


class Measurement(NamedTuple):
    """What one gateway did in one round."""

    requests_per_second: float
    cpu_ms: float  # for each request
    median_ms: float
    p99_ms: float


CASES = [
    Case("1 KB chat", kilobytes=1, stream=False, connections=32, compared_by="rate"),
    Case("200 KB chat", kilobytes=200, stream=False, connections=4, compared_by="cpu"),
    Case("200-chunk stream", kilobytes=1, stream=True, connections=4, compared_by="cpu"),
]
CONTENDERS = {
    "cachewall": Contender(peers.start_cachewall),
    "with 5,000 tenants": Contender(partial(peers.start_cachewall, tenants=5000), tenants=5000),
    "with Redis": Contender(partial(peers.start_cachewall, redis=True)),
    "from Messages": Contender(partial(peers.start_cachewall, chat_only=True), dialect="messages"),
    "from Responses": Contender(partial(peers.start_cachewall, chat_only=True), dialect="responses"),
    "nginx": Contender(peers.start_plain_proxy),
    "vllm-router": Contender(peers.start_router),
    "Portkey": Contender(peers.start_portkey),
    "LiteLLM": Contender(peers.start_litellm),
}
INSTALLED_PEERS = {"vllm-router", "Portkey", "LiteLLM"}
TAKE_RECORDED = {"cachewall", "with Redis", "nginx", "vllm-router"}  # The others are set up for chat only.


def chat_body(kilobytes: float, **fields: object) -> str:
    """Return the JSON of a conversation of about that size, in turns of about 5 KB or less."""
    turns = max(2, int(kilobytes) // 5)
    text = SENTENCE * int(1000 * kilobytes / turns / len(SENTENCE))
    messages = [{"role": "system", "content": text}]
    for turn in range(1, turns):
        role = "user" if turn % 2 else "assistant"
        messages.append({"role": role, "content": text})
    return json.dumps({"model": "chat", "messages": messages, "max_tokens": 256, **fields})


def body_in(dialect: str, case: Case) -> str:
    """Return the JSON of a case's conversation in a dialect. Each becomes the same chat request upstream."""
    body = json.loads(chat_body(case.kilobytes, stream=case.stream))
    if dialect == "chat":
        return json.dumps(body)
    system, *turns = body.pop("messages")
    if dialect == "messages":
        return json.dumps(body | {"system": system["content"], "messages": turns})
    body["max_output_tokens"] = body.pop("max_tokens")
    return json.dumps(body | {"instructions": system["content"], "input": turns})


def request_for(gateway: peers.RunningServer, contender: Contender, case: Case) -> Request:
    """Return a case's request, with the gateway's credentials."""
    headers = {"content-type": "application/json", **gateway.headers}
    if case.recorded:
        body = json.dumps(case.recorded.body | {"model": "chat"})
        return Request(case.recorded.path, case.recorded.headers | headers, body)
    return Request(PATHS[contender.dialect], headers, body_in(contender.dialect, case))


def check_reply(url: str, request: Request, case: Case) -> None:
    """Check that a gateway relays the upstream's whole text, since a quick error must not count as speed."""
    first_tenants_headers = {name: value.replace("%d", "0") for name, value in request.headers.items()}
    reply = httpx.post(url + request.path, content=request.body, headers=first_tenants_headers, timeout=60)
    if case.recorded:
        assert "event: message_stop" in reply.text, reply.text[:500]
        return
    sentences = peers.STREAM_CHUNKS // 5 if case.stream else 10
    deltas, _, _ = reply.text.partition("response.output_text.done")  # From there on, Responses repeats the text.
    assert deltas.count("lazy") == sentences, reply.text[:500]


def measure(
    gateway: peers.RunningServer, contender: Contender, case: Case, seconds: int, rate: float = 0
) -> Measurement:
    """Load one gateway for that many seconds: fully, or at about a `rate`."""
    request = request_for(gateway, contender, case)
    check_reply(gateway.url, request, case)
    tenants = contender.tenants
    if case.kilobytes > 1:
        tenants = min(tenants, MAX_LARGE_REQUESTS)
    cpu_before_s = gateway.cpu_seconds()
    result = send_load(gateway.url, request, tenants=tenants, connections=case.connections, seconds=seconds, rate=rate)
    cpu_ms = 1000 * (gateway.cpu_seconds() - cpu_before_s) / result.requests
    return Measurement(result.requests / result.seconds, cpu_ms, result.median_ms, result.p99_ms)


def at_half_load(
    gateway: peers.RunningServer, contender: Contender, case: Case, upstream_url: str, full_rate: float, seconds: int
) -> str:
    """Return the latency that a gateway adds at half of its own rate, over that of the upstream alone at that rate."""
    through = measure(gateway, contender, case, seconds, full_rate / 2)
    request = Request(f"/{case.location}{CHAT_PATH}", {}, body_in("chat", case))
    direct = send_load(
        upstream_url, request, tenants=1, connections=case.connections, seconds=2, rate=through.requests_per_second
    )
    added = f"{through.median_ms - direct.median_ms:.2f} ms, and {through.p99_ms - direct.p99_ms:.2f} at p99"
    return f"at {through.requests_per_second:.0f} a second it adds {added}"


def advantage(case: Case, rival: Contender, ours: Measurement, theirs: Measurement) -> float:
    """Return how many times better cachewall did than a rival in one round. Translation is always compared by CPU."""
    if case.compared_by == "rate" and rival.dialect == "chat":
        return ours.requests_per_second / theirs.requests_per_second
    return theirs.cpu_ms / ours.cpu_ms


def run_case(case: Case, names: list[str], upstream_url: str, root: Path, rounds: int, seconds: int) -> None:
    """Run one case on each gateway, and print a table."""
    measurements = {name: [] for name in names}
    with ExitStack() as stack:
        gateways = {}
        for name in names:
            folder = Path(tempfile.mkdtemp(dir=root))
            gateways[name] = CONTENDERS[name].start(stack, folder, f"{upstream_url}/{case.location}/v1")
        idle_megabytes = {name: gateway.megabytes() for name, gateway in gateways.items()}

        order = list(names)
        for round_number in range(1 + rounds):
            order.reverse()  # so that no gateway always follows the same other
            for name in order:
                measurement = measure(gateways[name], CONTENDERS[name], case, seconds)
                if round_number > 0:  # The first round only warms up.
                    measurements[name].append(measurement)

        print(f"\n{case.name}, {case.connections} connections")
        for name, gateway in gateways.items():
            rate = statistics.median(measurement.requests_per_second for measurement in measurements[name])
            cpu_ms = statistics.median(measurement.cpu_ms for measurement in measurements[name])
            pairs = zip(measurements["cachewall"], measurements[name], strict=True)
            ratio = statistics.median(advantage(case, CONTENDERS[name], ours, theirs) for ours, theirs in pairs)
            speed = f"{rate:8.0f} a second {cpu_ms:8.2f} ms of CPU"
            start = f"ready in {gateway.ready_seconds:5.2f} s with {idle_megabytes[name]:4.0f} MB"
            print(f"  {name:19} {speed}   {start}   cachewall {ratio:6.2f}x", flush=True)
            if case.compared_by == "rate":
                print(" " * 24 + at_half_load(gateway, CONTENDERS[name], case, upstream_url, rate, 2 * seconds))


def has_only_loopback() -> bool:
    """Return whether loopback is this process's only network interface."""
    return all(name == "lo" for _, name in socket.if_nameindex())


def restart_with_only_loopback() -> None:
    """Replace this process by the same benchmark in a new network namespace.

    Portkey cannot be told which address to listen on, so it would otherwise be open to the network.
    """
    benchmark = [sys.executable, "-m", __spec__.name, *sys.argv[1:]]
    with_loopback_up = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh", *benchmark]
    os.execvp("unshare", ["unshare", "--net", "--map-root-user", *with_loopback_up])


def main() -> None:
    """Run the chosen cases on cachewall and the chosen peers."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=5)
    parser.add_argument(
        "--only", nargs="*", choices=CONTENDERS, default=list(CONTENDERS), help="compare cachewall with only these"
    )
    parser.add_argument("--case", default="", metavar="TEXT", help="run only the cases whose names contain this")
    parser.add_argument(
        "--recorded", type=Path, metavar="FILE", help="an exchanges.json from `make agents`, as one more case"
    )
    options = parser.parse_args()
    names = list(dict.fromkeys(["cachewall", *options.only]))
    if INSTALLED_PEERS.intersection(names) and not has_only_loopback():
        peers.install_peers()
        restart_with_only_loopback()

    allow_many_connections()
    print(describe())
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        recorded = peers.read_recorded(options.recorded) if options.recorded else None
        upstream_url = peers.start_upstream(stack, root, peers.location_for(recorded) if recorded else "")
        for case in CASES:
            if options.case in case.name:
                run_case(case, names, upstream_url, root, options.rounds, options.seconds)
        if recorded:
            kilobytes = len(json.dumps(recorded.body)) // 1000
            name = f"Claude Code, {kilobytes} KB"
            case = Case(name, kilobytes, stream=True, connections=4, compared_by="cpu", recorded=recorded)
            names = [name for name in names if name in TAKE_RECORDED]
            run_case(case, names, upstream_url, root, options.rounds, options.seconds)


if __name__ == "__main__":
    main()
