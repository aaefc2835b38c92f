"""Sending load with `wrk`."""

import json
import random
import subprocess
import tempfile
from typing import NamedTuple

from tests.support.servers import program


class Request(NamedTuple):
    """One POST. In a header, `%d` stands for the number of a tenant."""

    path: str
    headers: dict[str, str]
    body: str


class Result(NamedTuple):
    """What `wrk` saw in one run."""

    requests: int
    errors: int
    seconds: float
    median_ms: float
    p99_ms: float


_REPORT = """
    function done(summary, latency)
        local errors = 0
        for _, count in pairs(summary.errors) do errors = errors + count end
        local median, p99 = latency:percentile(50) / 1e3, latency:percentile(99) / 1e3
        print(string.format("[%d, %d, %f, %f, %f]", summary.requests, errors, summary.duration / 1e6, median, p99))
    end"""


def send_load(url: str, request: Request, *, tenants: int, connections: int, seconds: int, rate: float = 0) -> Result:
    """Send the request as each tenant in turn, and exit if any fails.

    Each connection calls again at once. With a `rate`, it pauses at random, so that all send about so many a second.
    """
    script = _requests_script(request, tenants) + _REPORT
    if rate:
        script += f"\nfunction delay() return -math.log(1 - math.random()) * {1000 * connections / rate} + 0.5 end"
    with tempfile.NamedTemporaryFile("w", suffix=".lua") as file:
        file.write(script)
        file.flush()
        options = ["-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=30s", "-s", file.name]
        output = subprocess.check_output([program("wrk", "apt install wrk"), *options, url], text=True)
    result = Result(*json.loads(output.splitlines()[-1]))
    if result.errors:
        raise SystemExit(output)
    return result


def _requests_script(request: Request, tenants: int) -> str:
    """Return the Lua that makes each tenant's request, and starts with any tenant."""
    headers = ", ".join(f'["{name}"] = string.format("{value}", i)' for name, value in request.headers.items())
    return f"""
        local requests, sent = {{}}, {random.randrange(tenants)}
        function init()
            for i = 0, {tenants - 1} do
                requests[i] = wrk.format("POST", "{request.path}", {{{headers}}}, [==[{request.body}]==])
            end
        end
        function request()
            sent = sent + 1
            return requests[sent % {tenants}]
        end"""
