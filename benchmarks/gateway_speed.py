"""The gateway against Portkey and LiteLLM, with nginx as the limit. `wrk` is the load, and nginx the upstream.

They take turns within each round, and a figure is the median over rounds. Portkey cannot be told an address, so all of
it runs in a network namespace that has only loopback.
"""

import argparse
import json
import os
import re
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import httpx

from benchmarks import gateway_peers as peers
from benchmarks.machine import describe
from tests.support.servers import program

SENTENCE = 'The keeper counted the ships that passed, and wrote "all is well" in the log.\n'


class Case(NamedTuple):
    name: str
    kilobytes: int
    stream: bool
    connections: int
    figure: str
    targets: dict[str, float]


CASES = [
    Case("1 KB chat", 1, False, 32, "rate", {"Portkey": 2.5, "LiteLLM": 30}),
    Case("200 KB chat", 200, False, 4, "cpu", {"Portkey": 3, "LiteLLM": 10}),
    Case("200-chunk stream", 1, True, 4, "cpu", {"Portkey": 2, "LiteLLM": 35}),
]
GATEWAYS = {
    "cachewall": peers.cachewall,
    "with 5,000 tenants": partial(peers.cachewall, tenants=5000),
    "with Redis": partial(peers.cachewall, redis=True),
    "nginx": peers.nginx,
    "Portkey": peers.portkey,
    "LiteLLM": peers.litellm,
}


def body_of(kilobytes: float, **more: object) -> str:
    """A conversation, in turns of at most 5 KB."""
    turns = max(2, int(kilobytes) // 5)
    text = SENTENCE * int(1000 * kilobytes / turns / len(SENTENCE))
    messages = [
        {"role": "user" if turn % 2 else "assistant" if turn else "system", "content": text} for turn in range(turns)
    ]
    return json.dumps({"model": "chat", "messages": messages, "max_tokens": 256, **more})


def load(gateway: peers.Running, tenants: int, case: Case, folder: Path, seconds: int) -> dict[str, float]:
    """Requests a second, and milliseconds of CPU for each. The requests go round all the tenants."""
    body, path = body_of(case.kilobytes, stream=case.stream), "/v1/chat/completions"
    headers = {"content-type": "application/json", **gateway.headers}
    first = {name: value.replace("%d", "0") for name, value in headers.items()}
    reply = httpx.post(gateway.url + path, content=body, headers=first, timeout=60)
    assert reply.text.count("lazy") == (peers.CHUNKS // 5 if case.stream else 10), reply.text[:500]
    table = ", ".join(f'["{name}"] = string.format("{value}", i)' for name, value in headers.items())
    (folder / "load.lua").write_text(f"""
        local all, at = {{}}, 0
        function init()
            for i = 0, {min(tenants, 200 if case.kilobytes > 1 else tenants) - 1} do
                all[i] = wrk.format("POST", "{path}", {{{table}}}, [==[{body}]==])
            end
        end
        function request() at = at + 1 return all[at % (#all + 1)] end""")
    command = [program("wrk", "apt install wrk"), "-t1", f"-c{case.connections}", f"-d{seconds}s", "--timeout=30s"]
    before = gateway.cpu_seconds()
    said = subprocess.check_output([*command, "-s", folder / "load.lua", gateway.url], text=True)
    cpu_s, done = gateway.cpu_seconds() - before, int(re.search(r"(\d+) requests in", said)[1])
    assert "Non-2xx" not in said and "Socket errors" not in said, said
    return {"rate": float(re.search(r"Requests/sec: *([\d.]+)", said)[1]), "cpu": 1000 * cpu_s / done}


def compare(case: Case, names: list[str], upstream: str, root: Path, rounds: int, seconds: int) -> bool:
    """Prints a table, and returns whether its targets hold."""
    with ExitStack() as stack:
        folders = {name: Path(tempfile.mkdtemp(dir=root)) for name in names}
        target = f"{upstream}/{'stream' if case.stream else 'whole'}/v1"
        gateways = {name: GATEWAYS[name](stack, folder, target) for name, folder in folders.items()}
        idle = {name: gateway.megabytes() for name, gateway in gateways.items()}
        runs = [  # The first round warms up, and every other one goes backwards.
            {
                name: load(one, 5000 if "5,000" in name else 2, case, root, seconds)
                for name, one in list(gateways.items())[:: 1 if turn % 2 else -1]
            }
            for turn in range(1 + rounds)
        ][1:]
    print(f"\n{case.name}, {case.connections} connections")
    holds = True
    for name, gateway in gateways.items():
        rate, cpu = (statistics.median(run[name][figure] for run in runs) for figure in ("rate", "cpu"))
        ratios = [run["cachewall"][case.figure] / run[name][case.figure] for run in runs]
        ratio = statistics.median(ratios) ** (1 if case.figure == "rate" else -1)
        holds &= ratio >= case.targets.get(name, 0)
        against = f"cachewall {ratio:6.2f}x" + f" (target {case.targets.get(name)})" * (name in case.targets)
        start = f"ready in {gateway.ready_seconds:5.2f} s with {idle[name]:4.0f} MB"
        print(f"  {name:19} {rate:8.0f} a second {cpu:8.2f} ms of CPU   {start}   {against}", flush=True)
    return holds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=5)
    parser.add_argument("--only", nargs="*", choices=GATEWAYS, default=list(GATEWAYS), help="beside cachewall")
    parser.add_argument("--case", default="", metavar="TEXT", help="the cases whose names have it")
    options = parser.parse_args()
    if {"Portkey", "LiteLLM"} & set(options.only) and any(name != "lo" for _, name in socket.if_nameindex()):
        peers.install_peers()
        inside = [
            "sh",
            "-c",
            'ip link set lo up && exec "$@"',
            "sh",
            sys.executable,
            "-m",
            __spec__.name,
            *sys.argv[1:],
        ]
        os.execvp("unshare", ["unshare", "--net", "--map-root-user", *inside])
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    print(describe())
    with ExitStack() as stack:
        root, names = (
            Path(stack.enter_context(tempfile.TemporaryDirectory())),
            list(dict.fromkeys(["cachewall", *options.only])),
        )
        upstream = peers.upstream(stack, root)
        cases = [case for case in CASES if options.case in case.name]
        return int(not min(compare(case, names, upstream, root, options.rounds, options.seconds) for case in cases))


if __name__ == "__main__":
    sys.exit(main())
