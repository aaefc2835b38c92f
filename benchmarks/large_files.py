"""Measure one gateway's time and memory for files and batches as large as the providers take.

The official SDKs call it with the default walls on, and a stand-in keeps the files.
"""

import json
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
from aiohttp import web

from benchmarks.machine import describe
from tests.support.batches import CHAT, entry, line, saying
from tests.support.deployment import Caller, Deployment
from tests.support.servers import eventually
from tests.support.storing import Storing

FILE_BYTES = 500 * 2**20
OPENAI_LINES = 50_000
ANTHROPIC_LINES = 100_000
SENTENCE = "The quick brown fox jumps over the lazy dog. "


class Forgetful(Storing):
    """It keeps no prompts, since comparing each with all before it would take hours."""

    def answer_to(self, path: str, body: dict, is_probe: bool = False) -> tuple:
        self.prompts.clear()
        return super().answer_to(path, body, is_probe)

    async def _create(self, request: web.Request) -> web.Response:
        return await super()._create(request.clone(client_max_size=2**30))


@contextmanager
def measured(gateway: Caller, step: str) -> Iterator[None]:
    """Print a row with a step's time, and the most memory that the gateway had during it."""
    process, done = psutil.Process(gateway.process.pid), threading.Event()
    sizes = [process.memory_info().rss]

    def sample() -> None:
        while not done.wait(0.02):
            sizes.append(process.memory_info().rss)

    sampler = threading.Thread(target=sample, daemon=True)
    sampler.start()
    started_s, used_s = time.monotonic(), sum(process.cpu_times()[:2])
    yield
    done.set()
    sampler.join()
    cpu_s = sum(process.cpu_times()[:2]) - used_s
    print(f"| {step} | {time.monotonic() - started_s:.1f} s | {cpu_s:.1f} s | {max(sizes) / 1e6:.0f} MB |", flush=True)


def move_a_file(gateway: Caller, folder: Path) -> None:
    """Upload a file, and download it again."""
    path = folder / "large.pdf"
    with path.open("wb") as file:
        for _ in range(FILE_BYTES // 2**20):
            file.write(os.urandom(2**20))
    files = gateway.sdk("a").files
    with measured(gateway, "Upload 500 MiB"), path.open("rb") as file:
        uploaded = files.create(file=file, purpose="user_data")
    with measured(gateway, "Download it"), files.with_streaming_response.content(uploaded.id) as reply:
        assert sum(map(len, reply.iter_bytes())) == FILE_BYTES
    files.delete(uploaded.id)


def run_openai_batch(gateway: Caller, account: Storing, folder: Path) -> None:
    """Upload a batch, wait until it is charged, and download its results."""
    path = folder / "batch.jsonl"
    with path.open("w") as file:
        for number in range(OPENAI_LINES):
            print(json.dumps(line(f"line-{number}", messages=saying(SENTENCE * 80))), file=file)
    client = gateway.sdk("a")
    with measured(gateway, f"Upload 50,000 lines, {path.stat().st_size / 1e6:.0f} MB"), path.open("rb") as file:
        uploaded = client.files.create(file=file, purpose="batch")
    batch = client.batches.create(input_file_id=uploaded.id, endpoint=CHAT, completion_window="24h")
    account.finish()
    with measured(gateway, "Charge their results"):
        output_id = eventually(lambda: client.batches.retrieve(batch.id).output_file_id, timeout=600)
    with measured(gateway, "Download them"):
        assert client.files.content(output_id).text.count("\n") == OPENAI_LINES


def run_anthropic_batch(gateway: Caller, account: Storing) -> None:
    """Create a batch, wait until it is charged, and read its results."""
    requests = [entry(f"line-{number}", messages=saying(SENTENCE * 45)) for number in range(ANTHROPIC_LINES)]
    body = json.dumps({"requests": requests})
    with measured(gateway, f"Send 100,000 requests to Anthropic, {len(body) / 1e6:.0f} MB"):
        batch = gateway.post("/v1/messages/batches", content=body, timeout=600).raise_for_status().json()
    account.finish()
    batches = gateway.anthropic("a").messages.batches
    with measured(gateway, "Charge their results"):
        eventually(lambda: batches.retrieve(batch["id"]).processing_status == "ended", timeout=600)
    with measured(gateway, "Download them"):
        assert sum(1 for _ in batches.results(batch["id"])) == ANTHROPIC_LINES


def main() -> None:
    """Print the table."""
    print(describe())
    print("| Step | Time | The gateway's processor time | Its peak memory |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as name, Forgetful() as account:
        folder, key = Path(name), {"file": "upstream.key"}
        upstreams = {
            "openai": {"kind": "openai", "urls": account.url, "api_key": key},
            "anthropic": {"kind": "anthropic", "urls": account.root, "api_key": key},
        }
        models = {"chat": {"upstream": "openai"}, "claude": {"upstream": "anthropic"}}
        deployment = Deployment(folder, account.url, settings={"upstreams": upstreams, "models": models})
        with deployment.serving() as gateway:
            with measured(gateway, "Idle"):
                time.sleep(2)
            move_a_file(gateway, folder)
            run_openai_batch(gateway, account, folder)
            run_anthropic_batch(gateway, account)


if __name__ == "__main__":
    main()
