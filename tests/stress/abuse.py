"""Abusing a gateway that has a cap on its memory, while a quiet tenant goes on calling. It needs Linux."""

import asyncio
import os
import re
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import psutil
import uvloop

from cachewall.cli.serve import raise_open_file_limit
from tests.stress.abusers import abuses, costly_request, exchange, for_a_while, max_body_bytes, request_of
from tests.stress.bystanders import quiet_tenant, upstreams
from tests.stress.costly_inputs import EXCHANGES, chat
from tests.support.deployment import Deployment

MEMORY_CAP_BYTES = 2048 * 2**20  # what the manual gives for one worker with the default budget
GIVE_UP_S = 300
TENANTS = {
    **{name: {} for name in ("quiet", "hostile", "hoarder", "bomber", "flooder", "revoked")},
    "strict": {"redact": {"detect": ["secrets", "cards", "emails"]}},
    "limited": {"redact": {"detect": ["cards"]}, "limits": {"requests_per_minute": 1}},
    "unheld": {"timing": "off"},
    "single": {"timing": "off", "limits": {"concurrency": 1}},
}


class Outcome(NamedTuple):
    said: str  # the statuses that the abuser got
    calls: list  # the quiet tenant's, meanwhile
    cpu_seconds: float  # of the gateway
    peak_bytes: int  # resident

    @property
    def lost(self):
        return sum(call.status != 200 for call in self.calls)

    def percentile(self, percent):
        seconds = sorted(call.seconds for call in self.calls)
        return seconds[min(len(seconds) - 1, len(seconds) * percent // 100)]


class Siege(NamedTuple):
    said: dict  # by abuse
    outcome: Outcome
    revoked_after_s: float
    quarantined_after_s: float


class Target:
    """A gateway with the default walls and limits, but for short timeouts."""

    def __init__(self, gateway, replica_urls, scale):
        url = urlsplit(gateway.url)
        self.address = (url.hostname, url.port)
        self.gateway = gateway
        self.abuses = abuses(self.address, scale)
        self._scale = scale
        self._replica_urls = replica_urls
        self._process = psutil.Process(gateway.process.pid)

    @contextmanager
    def with_quiet_tenant(self):
        with quiet_tenant(self.address) as self._take_calls:
            yield

    def measure(self, abuse):
        """Run a coroutine, and return what it returned with the gateway's CPU time and added memory."""
        resident_before = self._process.memory_info().rss
        cpu_before = sum(self._process.cpu_times()[:2])
        Path(f"/proc/{self._process.pid}/clear_refs").write_text("5")  # to start the peak again
        said = uvloop.run(for_a_while(GIVE_UP_S, abuse))
        return said, sum(self._process.cpu_times()[:2]) - cpu_before, self._peak_bytes() - resident_before

    def observe(self, abuse):
        """Run a coroutine, and return what it returned with what the quiet tenant saw meanwhile."""
        self._take_calls()
        said, cpu_seconds, _ = self.measure(abuse)
        return Outcome(said, self._take_calls(), cpu_seconds, self._peak_bytes())

    def _peak_bytes(self):
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self._process.pid}/status").read_text())[1]) * 1024

    def besiege(self):
        """Run all abuses at once, and meanwhile revoke a key and quarantine a replica."""
        for name in EXCHANGES:
            costly_request(name, self._scale)
        # The quarantine ends the requests that are open on its replica, and only a retry takes them to the other.
        self.gateway.deployment.settings["upstreams"]["pool"]["retries"] = 1
        self.gateway.deployment.write_settings()

        async def all_at_once():
            running = {name: asyncio.create_task(abuse()) for name, abuse in self.abuses.items()}
            await asyncio.sleep(1)
            revoked_after_s = await self._revoke()
            await asyncio.to_thread(self.gateway.deployment.command, "quarantine", "second")
            quarantined_at = time.monotonic()
            await asyncio.sleep(3)
            return {name: await task for name, task in running.items()}, revoked_after_s, quarantined_at

        outcome = self.observe(all_at_once())
        said, revoked_after_s, quarantined_at = outcome.said
        port = str(urlsplit(self._replica_urls[1]).port)
        last_served = max(call.started for call in outcome.calls if call.replica == port)
        return Siege(said, outcome, revoked_after_s, max(0, last_served - quarantined_at))

    async def _revoke(self):
        """Return how long after its revocation a key was last accepted."""
        self.gateway.deployment.write_policy("revoked", api_keys=[])
        revoked_at = last_accepted = time.monotonic()
        while True:
            sent = time.monotonic()
            if await exchange(self.address, request_of(chat("Hello"), "revoked")) == "401":
                return last_accepted - revoked_at
            last_accepted = sent
            await asyncio.sleep(0.05)


@contextmanager
def target(folder, scale, altered="impatient"):
    raise_open_file_limit()
    with ExitStack() as stack:
        urls = stack.enter_context(upstreams(3, scales={1, scale}))
        pool = {"kind": "vllm", "urls": [{"url": urls[0], "name": "first"}, {"url": urls[1], "name": "second"}]}
        settings = {
            "upstreams": {
                "pool": pool | {"timeouts": {"first_byte_seconds": 6 * scale}, "retries": 0},
                "limited": {"kind": "vllm", "urls": urls[2], "concurrency": 8},
            },
            "models": {"chat": {"upstream": "pool"}, "limited": {"upstream": "limited"}},
            "max_body_bytes": max_body_bytes(scale),
        }
        deployment = Deployment(folder, urls[0], tenants=TENANTS, settings=settings, quick_hold=True)
        gateway = stack.enter_context(deployment.serving(altered=altered))
        psutil.Process(gateway.process.pid).rlimit(psutil.RLIMIT_DATA, (MEMORY_CAP_BYTES, MEMORY_CAP_BYTES))
        _leave_a_core_free(stack)
        yield Target(gateway, urls, scale)


def _leave_a_core_free(stack):
    """Keep this process off one core, as the abusers that it plays would be on other machines."""
    _, *others = cores = sorted(os.sched_getaffinity(0))
    if others:
        os.sched_setaffinity(0, others)
        stack.callback(os.sched_setaffinity, 0, cores)
