"""Compare the gateway's speed with that of Portkey, LiteLLM and a plain nginx proxy.

`wrk` sends the load, and nginx is the upstream. The gateways take turns within each round, and a figure is the median
over the rounds. The contenders "from Messages" and "from Responses" are cachewall translating those dialects to chat.
"""

import argparse
import json
import os
import random
import re
import socket
import statistics
import subprocess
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
from tests.support.requests import PATHS
from tests.support.servers import program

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


class Contender(NamedTuple):
    """One gateway in one configuration."""

    start: Callable[[ExitStack, Path, str], peers.RunningServer]
    tenants: int = 2
    dialect: str = "chat"  # of its clients


class Measurement(NamedTuple):
    """What one gateway did in one round."""

    requests_per_second: float
    cpu_ms: float  # for each request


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
    "Portkey": Contender(peers.start_portkey),
    "LiteLLM": Contender(peers.start_litellm),
}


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


def check_reply(url: str, headers: dict[str, str], body: str, case: Case) -> None:
    """Check that a gateway relays the upstream's whole text, since a quick error must not count as speed."""
    first_tenants_headers = {name: value.replace("%d", "0") for name, value in headers.items()}
    reply = httpx.post(url, content=body, headers=first_tenants_headers, timeout=60)
    sentences = peers.STREAM_CHUNKS // 5 if case.stream else 10
    deltas, _, _ = reply.text.partition("response.output_text.done")  # From there on, Responses repeats the text.
    assert deltas.count("lazy") == sentences, reply.text[:500]


def wrk_script(path: str, headers: dict[str, str], body: str, tenants: int) -> str:
    """Return a Lua script with which `wrk` sends the body as each tenant in turn, starting with any."""
    header_table = ", ".join(f'["{name}"] = string.format("{value}", i)' for name, value in headers.items())
    return f"""
        local requests, sent = {{}}, {random.randrange(tenants)}
        function init()
            for i = 0, {tenants - 1} do
                requests[i] = wrk.format("POST", "{path}", {{{header_table}}}, [==[{body}]==])
            end
        end
        function request()
            sent = sent + 1
            return requests[sent % {tenants}]
        end"""


def measure(gateway: peers.RunningServer, contender: Contender, case: Case, folder: Path, seconds: int) -> Measurement:
    """Load one gateway with `wrk` for that many seconds."""
    path, body = PATHS[contender.dialect], body_in(contender.dialect, case)
    headers = {"content-type": "application/json", **gateway.headers}
    check_reply(gateway.url + path, headers, body, case)
    tenants = contender.tenants
    if case.kilobytes > 1:
        tenants = min(tenants, MAX_LARGE_REQUESTS)
    script = folder / "load.lua"
    script.write_text(wrk_script(path, headers, body, tenants))

    wrk = program("wrk", "apt install wrk")
    command = [wrk, "-t1", f"-c{case.connections}", f"-d{seconds}s", "--timeout=30s", "-s", script, gateway.url]
    cpu_before_s = gateway.cpu_seconds()
    output = subprocess.check_output(command, text=True)
    cpu_s = gateway.cpu_seconds() - cpu_before_s

    assert "Non-2xx" not in output, output
    assert "Socket errors" not in output, output
    requests = int(re.search(r"(\d+) requests in", output)[1])
    requests_per_second = float(re.search(r"Requests/sec: *([\d.]+)", output)[1])
    return Measurement(requests_per_second, cpu_ms=1000 * cpu_s / requests)


def advantage(case: Case, rival: Contender, ours: Measurement, theirs: Measurement) -> float:
    """Return how many times better cachewall did than a rival in one round. Translation is always compared by CPU."""
    if case.compared_by == "rate" and rival.dialect == "chat":
        return ours.requests_per_second / theirs.requests_per_second
    return theirs.cpu_ms / ours.cpu_ms


def run_case(case: Case, names: list[str], upstream_url: str, root: Path, rounds: int, seconds: int) -> None:
    """Run one case on each gateway, and print a table."""
    location = "stream" if case.stream else "whole"
    measurements = {name: [] for name in names}
    with ExitStack() as stack:
        gateways = {}
        for name in names:
            folder = Path(tempfile.mkdtemp(dir=root))
            gateways[name] = CONTENDERS[name].start(stack, folder, f"{upstream_url}/{location}/v1")
        idle_megabytes = {name: gateway.megabytes() for name, gateway in gateways.items()}

        order = list(names)
        for round_number in range(1 + rounds):
            order.reverse()  # so that no gateway always follows the same other
            for name in order:
                measurement = measure(gateways[name], CONTENDERS[name], case, root, seconds)
                if round_number > 0:  # The first round only warms up.
                    measurements[name].append(measurement)

    print(f"\n{case.name}, {case.connections} connections")
    for name in names:
        rate = statistics.median(measurement.requests_per_second for measurement in measurements[name])
        cpu_ms = statistics.median(measurement.cpu_ms for measurement in measurements[name])
        pairs = zip(measurements["cachewall"], measurements[name], strict=True)
        ratio = statistics.median(advantage(case, CONTENDERS[name], ours, theirs) for ours, theirs in pairs)
        speed = f"{rate:8.0f} a second {cpu_ms:8.2f} ms of CPU"
        start = f"ready in {gateways[name].ready_seconds:5.2f} s with {idle_megabytes[name]:4.0f} MB"
        print(f"  {name:19} {speed}   {start}   cachewall {ratio:6.2f}x", flush=True)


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
    options = parser.parse_args()
    names = list(dict.fromkeys(["cachewall", *options.only]))
    if ("Portkey" in names or "LiteLLM" in names) and not has_only_loopback():
        peers.install_peers()
        restart_with_only_loopback()

    allow_many_connections()
    print(describe())
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        upstream_url = peers.start_upstream(stack, root)
        for case in CASES:
            if options.case in case.name:
                run_case(case, names, upstream_url, root, options.rounds, options.seconds)


if __name__ == "__main__":
    main()
