"""Requests that are costly for the backend, one kind after another, while a quiet owner goes on calling.

`python -m tests.stress.backend_abuse` runs it alone, and prints the figures.
"""

import asyncio
import gzip
import json
import shutil
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from itertools import cycle
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import aiohttp
import psutil
import uvloop

from cachewall_backend.model.files import locate
from tests.support.model import MODEL
from tests.support.servers import eventually, free_port, process, status_of
from tests.support.tiny import TOOL_TEMPLATE, write_tiny_chat_model

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
GIVE_UP_S = 180
HELLO = [{"role": "user", "content": "Hello"}]

_BACKEND = "from cachewall_backend.__main__ import app; app(prog_name='cachewall backend')"
_SMALL_BUDGETS = """
from cachewall_backend.api import budgets, outbox
budgets.JOB_SECONDS = budgets.MAX_SAVED_TOKEN_SECONDS = 0.1
budgets.OPEN_REQUESTS_BYTES = 2**25
outbox.MAX_UNSENT_BYTES = 2**17
"""


class Ending(NamedTuple):
    said: str  # each distinct status, with the budget that it names if any; or `left`, or `never ended`
    seconds: float
    quiet_seconds: list[float]  # the latency of each of the quiet owner's calls meanwhile


class Results(NamedTuple):
    endings: dict[str, Ending]
    statuses: list[int]  # the quiet owner's
    alone_seconds: list[float]  # its latencies before the first abuse
    idle_megabytes: float  # of the backend with its children
    peak_megabytes: float
    leftover_processes: int  # children that outlived the backend

    @property
    def abused_seconds(self):
        return [seconds for ending in self.endings.values() for seconds in ending.quiet_seconds]


class Abuse(NamedTuple):
    path: str
    fields: dict
    copies: int = 4  # sent at once
    owners: int = 1
    manner: str = "waits"  # or `leaves`, `never reads`, `stops short` or `compressed`


def with_schema(schema, **fields):
    response_format = {"type": "json_schema", "json_schema": {"schema": schema}}
    return {"messages": HELLO, "max_tokens": 16, "response_format": response_format, **fields}


def pattern(regex):
    return {"type": "string", "pattern": regex}


def required(count):
    return {"type": "object", "required": [f"p{number}" for number in range(count)]}


def chain(length, link):
    """A schema of definitions that each refer to the next."""
    links = {f"d{number}": link({"$ref": f"#/$defs/d{number + 1}"}) for number in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": {**links, f"d{length}": {"const": 1}}}


def tools(count, parameters):
    return [{"type": "function", "function": {"name": f"f{n}", "parameters": parameters}} for n in range(count)]


def schema_abuses():
    blow_up = with_schema(pattern("^((a{1000}){1000}){1000}$"))
    optional = {"type": "object", "properties": {f"p{number}": {"type": "string"} for number in range(4000)}}
    either = [{"anyOf": [{"required": [f"a{number}"]}, {"required": [f"b{number}"]}]} for number in range(24)]
    lengths = [{"type": "string", "minLength": 100 + number, "maxLength": 200 + 2 * number} for number in range(300)]
    pairs = chain(40, lambda item: {"type": "array", "minItems": 2, "maxItems": 2, "items": item})
    forced = {"messages": HELLO, "tool_choice": "required", "max_tokens": 16}
    return {
        "a regex that blows up": Abuse(CHAT, blow_up, copies=8),
        "a regex that blows up, from 8 owners": Abuse(CHAT, blow_up, copies=8, owners=8),
        "a regex that blows up later": Abuse(CHAT, with_schema(pattern("^[ab]((a{1000}){1000}){1000}$"))),
        "100,000 required names": Abuse(CHAT, with_schema(required(100_000))),
        "100,000 names, and clients that leave": Abuse(
            CHAT, with_schema(required(100_000)), copies=16, manner="leaves"
        ),
        "4,000 optional properties": Abuse(CHAT, with_schema(optional)),
        "an enum of 200,000": Abuse(CHAT, with_schema({"enum": [f"w{n}x{n * 7919}" for n in range(200_000)]})),
        "2^24 combinations of anyOf": Abuse(CHAT, with_schema({"type": "object", "allOf": either})),
        "300 overlapping lengths": Abuse(CHAT, with_schema({"anyOf": lengths})),
        "a chain of 4,900 references": Abuse(CHAT, with_schema(chain(4900, lambda item: item))),
        "references that double 40 times": Abuse(CHAT, with_schema(pairs)),
        "a huge minItems": Abuse(CHAT, with_schema({"type": "array", "minItems": 10**8, "maxItems": 10**9})),
        "a huge minLength": Abuse(CHAT, with_schema({"type": "string", "minLength": 10**9})),
        "slow masks for 16 choices": Abuse(CHAT, with_schema(pattern("^.*a.{200}$"), n=16), copies=1),
        "a forced call that blows up": Abuse(CHAT, {**forced, "tools": tools(1, pattern("^(a{1000}){9999}$"))}),
    }


def other_abuses(scale):
    sampling = {
        "prompt": "Hello",
        "n": 16,
        "max_tokens": 16,
        "logit_bias": dict.fromkeys(range(1024), -1),
        "stop": [chr(97 + number) * 256 for number in range(16)],
        "stop_token_ids": [2] * (1_000_000 // scale),
        "repetition_penalty": 1.1,
        "frequency_penalty": 1,
    }
    verbose = {"messages": HELLO, "n": 16, "max_tokens": 32, "logprobs": True, "top_logprobs": 20, "ignore_eos": True}
    huge = {"prompt": "word " * (6_000_000 // scale)}
    return {
        "600,000 digits to tokenize": Abuse("/tokenize", {"prompt": "1" * 600_000}),
        "one word of 600,000 emoji": Abuse(COMPLETIONS, {"prompt": "😀" * 600_000}),
        "128 long prompts": Abuse(COMPLETIONS, {"prompt": ["1" * (200_000 // scale)] * 128}),
        "a million token ids, 128 times": Abuse(COMPLETIONS, {"prompt": [5] * (1_000_000 // scale), "n": 128}),
        "200,000 messages": Abuse(CHAT, {"messages": HELLO * (200_000 // scale)}),
        "100,000 tools to tokenize": Abuse("/tokenize", {"messages": HELLO, "tools": tools(100_000 // scale, None)}),
        "every sampling list at its longest": Abuse(COMPLETIONS, sampling, copies=1),
        "a whole reply with log probabilities": Abuse(CHAT, verbose, copies=1),
        "a stream that is never read": Abuse(CHAT, {**verbose, "stream": True}, copies=1, manner="never reads"),
        "large compressed bodies": Abuse(COMPLETIONS, huge, copies=64, manner="compressed"),
        "large bodies that stop short": Abuse(COMPLETIONS, huge, copies=32, manner="stops short"),
    }


def body_of(abuse, owner):
    body = json.dumps({"model": "served", "cache_owner": owner, **abuse.fields}, ensure_ascii=False).encode()
    if abuse.manner == "compressed":
        return gzip.compress(body, 1)
    return body


def summary_of(status, text):
    for limit in ("CPU time", "MiB of memory", "context length", "reply is larger"):
        if status != 200 and limit in text:
            return f"{status} ({limit.removeprefix('MiB of ')})"
    return str(status)


async def write_in_pieces(writer, body):
    """Write a body without holding this event loop, on which the quiet owner's calls are timed."""
    with suppress(ConnectionError, RuntimeError):  # uvloop raises the second once the backend has hung up.
        for start in range(0, len(body), 2**16):
            writer.write(body[start : start + 2**16])
            await writer.drain()
            await asyncio.sleep(0)


async def send(url, abuse, body, patience_s):
    """Send one request, and say how it ended. A client that does not wait for its reply leaves after `patience_s`."""
    reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
    encoding = "gzip" if abuse.manner == "compressed" else "identity"
    length = len(body) + 1 if abuse.manner == "stops short" else len(body)
    head = f"host: x\r\nconnection: close\r\ncontent-encoding: {encoding}\r\ncontent-length: {length}"
    reply = b""
    writer.write(f"POST {abuse.path} HTTP/1.1\r\n{head}\r\n\r\n".encode())
    writing = asyncio.create_task(write_in_pieces(writer, body))
    try:
        if abuse.manner == "never reads":
            writer.transport.pause_reading()
        async with asyncio.timeout(None if abuse.manner in ("waits", "compressed") else patience_s):
            while piece := await reader.read(65536):
                reply = (reply + piece)[:4096]
    except TimeoutError:
        if not reply:
            return "left"
    except ConnectionError:
        pass
    finally:
        writing.cancel()
        writer.transport.abort()
    if not reply:
        return "closed"
    return summary_of(int(reply.split()[1]), reply.decode(errors="replace"))


async def send_copies(url, abuse, bodies, patience_s):
    try:
        async with asyncio.timeout(GIVE_UP_S):
            copies = [send(url, abuse, bodies[number % len(bodies)], patience_s) for number in range(abuse.copies)]
            return ", ".join(sorted(set(await asyncio.gather(*copies))))
    except TimeoutError:
        return "never ended"


class QuietOwner:
    """Asks for three tokens at a time, with a small schema every other time."""

    def __init__(self, session):
        self.statuses = []
        self._session = session
        plain = {"messages": HELLO, "max_tokens": 3, "ignore_eos": True}
        self._requests = cycle([plain, with_schema(required(2), max_tokens=3)])

    async def call(self):
        body = {"model": "served", "cache_owner": "quiet", "cache_salt": "quiet", **next(self._requests)}
        started = time.monotonic()
        async with self._session.post(CHAT, json=body) as reply:
            await reply.read()
        self.statuses.append(reply.status)
        return time.monotonic() - started

    async def call_until(self, task):
        latencies = [await self.call()]
        while not task.done():
            await asyncio.wait([task], timeout=0.1)
            latencies.append(await self.call())
        return latencies


async def besiege(url, abuses, calls_alone, patience_s):
    endings = {}
    async with aiohttp.ClientSession(url) as session:
        quiet = QuietOwner(session)
        for _ in range(2):  # to warm up
            await quiet.call()
        alone = [await quiet.call() for _ in range(calls_alone)]
        for name, abuse in abuses.items():
            bodies = [body_of(abuse, f"hostile-{number}") for number in range(abuse.owners)]
            started = time.monotonic()
            sending = asyncio.create_task(send_copies(url, abuse, bodies, patience_s))
            latencies = await quiet.call_until(sending)
            endings[name] = Ending(sending.result(), time.monotonic() - started, latencies)
    return endings, quiet.statuses, alone


def megabytes_of(backend):
    """The memory of a process and its children. A page that several children share counts once, where that is known."""
    total = backend.memory_info().rss
    for child in backend.children(recursive=True):
        with suppress(psutil.Error):
            memory = child.memory_full_info()
            total += getattr(memory, "pss", memory.uss)
    return total / 1e6


@contextmanager
def sampling_memory(backend):
    """Yield a list that gets the memory of the backend and its children five times a second."""
    samples = [megabytes_of(backend)]
    done = threading.Event()

    def sample():
        while not done.wait(0.2):
            samples.append(megabytes_of(backend))

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()


def is_alive(child):
    with suppress(psutil.NoSuchProcess):
        return child.is_running() and child.status() != psutil.STATUS_ZOMBIE
    return False


def write_model(folder, tiny):
    """The real model or a tiny one, with a chat template that has tools."""
    folder.mkdir()
    if tiny:
        write_tiny_chat_model(folder)
        return
    source = locate(MODEL)
    (folder / "model.safetensors").symlink_to(source / "model.safetensors")
    for name in ("config.json", "tokenizer.json"):
        shutil.copy(source / name, folder)
    (folder / "chat_template.jinja").write_text(TOOL_TEMPLATE)


def run(folder, *, short=False, only=None):
    """Start a backend on the real model, and run each abuse, or those named in `only`, beside the quiet owner.

    The `short` form has a tiny model, smaller budgets, and fewer and smaller requests.
    """
    abuses = schema_abuses() | other_abuses(scale=10 if short else 1)
    abuses = {name: abuses[name] for name in only or abuses}
    if short:
        abuses = {name: abuse._replace(copies=max(abuse.owners, abuse.copies // 4)) for name, abuse in abuses.items()}
    write_model(folder / "model", tiny=short)
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    log = folder / "backend.log"
    program = _SMALL_BUDGETS + _BACKEND if short else _BACKEND
    flags = ["--model", folder / "model", "--served-model-name", "served", "--port", port, "--device", "cpu"]
    flags += ["--kv-tokens", 16384]
    if short:
        flags += ["--max-running", 4, "--max-queue", 16]
    with process([sys.executable, "-c", program, *flags], log) as child:
        eventually(lambda: child.poll() is not None or status_of(f"{url}/readyz") == 200, timeout=180)
        assert child.poll() is None, log.read_text()
        backend = psutil.Process(child.pid)
        with sampling_memory(backend) as megabytes:
            siege = besiege(url, abuses, calls_alone=4 if short else 40, patience_s=0.3 if short else 5)
            endings, statuses, alone = uvloop.run(siege)
        children = backend.children(recursive=True)
    with suppress(AssertionError):
        eventually(lambda: not any(map(is_alive, children)), timeout=5)
    return Results(endings, statuses, alone, megabytes[0], max(megabytes), sum(map(is_alive, children)))


def report(results):
    """Return the figures as text."""

    def spread(latencies):
        ordered = sorted(latencies)
        p50, p99 = (ordered[int(share * len(ordered))] for share in (0.5, 0.99))
        return f"median {p50:.2f} s, 99th percentile {p99:.2f} s"

    lines = []
    for name, (said, seconds, quiet_seconds) in results.endings.items():
        lines.append(f"{name:38} {said:36} {seconds:5.1f} s, the quiet owner's slowest {max(quiet_seconds):.2f} s")
    lines.append(f"{results.statuses.count(200)} of the quiet owner's {len(results.statuses)} calls were served.")
    lines.append(f"Alone: {spread(results.alone_seconds)}. Under abuse: {spread(results.abused_seconds)}.")
    lines.append(f"Memory: {results.idle_megabytes:.0f} MB idle, {results.peak_megabytes:.0f} MB at the peak.")
    lines.append(f"Processes that outlived the backend: {results.leftover_processes}.")
    return "\n".join(lines)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        print(report(run(Path(temporary), only=sys.argv[1:])))
