"""Workers as processes, killed in the middle of transfers."""

import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

from tests.support.model import MODEL
from tests.support.servers import cachewall, eventually
from tests.support.split import Worker
from tests.support.tiny import complete, text_of_reference

pytestmark = pytest.mark.slow

PROMPTS = [random.Random(seed).choices(range(512), k=200) for seed in range(4)]


@contextmanager
def traffic(decode, expected):
    """Eight callers without a pause, so that transfers are always open. Gives the list of their results."""
    results, stop = [], threading.Event()

    def call(number):
        while not stop.wait(0.001) and len(results) < 20_000:
            try:
                body = complete(decode, PROMPTS[number % 4], 3, salt=None).json()
                results.append(
                    body["error"]["code"] if "error" in body else body["choices"][0]["text"] == expected[number % 4]
                )
            except httpx.TransportError:
                results.append("unreachable")
                stop.wait(0.1)

    with ThreadPoolExecutor(8) as callers:
        running = [callers.submit(call, number) for number in range(8)]
        try:
            yield results
        finally:
            stop.set()
    assert all(one.result() is None for one in running)


def test_a_death_touches_only_its_pairs_and_a_restarted_worker_rejoins(tiny, tmp_path, cleanup):
    expected = [text_of_reference(tiny, prompt, 3) for prompt in PROMPTS]
    doomed, steady = (Worker(cleanup, tmp_path, tiny[0], "--role", "prefill", "--kv-tokens", 2048) for _ in range(2))
    decode = Worker(
        cleanup, tmp_path, tiny[0], "--role", "decode", "--kv-tokens", 2048, "--prefill", doomed.url, steady.url
    )
    decode.wait()
    eventually(lambda: decode.stats()["prefill_workers"] == 2, timeout=120)
    with traffic(decode, expected) as results:
        eventually(lambda: results.count(True) > 20 and doomed.stats()["running"] > 1)
        doomed.kill()
        before = len(results)
        eventually(lambda: len(results) > before + 40 and set(results[-20:]) == {True})
    assert set(results) <= {True, "kv_transfer_failed"}
    eventually(lambda: decode.is_idle() and steady.is_idle())
    assert (
        decode.stats()["pages"]["free"] == 128
        and decode.log.read_text().count(f"joined the prefill worker {steady.url}") == 1
    )

    eventually(lambda: decode.stats()["prefill_workers"] == 1, timeout=120)
    doomed.start("--kv-tokens", 300, "--max-model-len", 300)
    eventually(lambda: decode.stats()["prefill_workers"] == 2, timeout=120)
    assert decode.http.get("/v1/models").json()["data"][0]["max_model_len"] == 300
    with traffic(decode, expected) as results:
        eventually(lambda: doomed.stats()["prompt_tokens"] > 1000 and steady.stats()["running"])
        decode.kill()
    assert set(results) <= {True, "unreachable"}
    eventually(lambda: doomed.is_idle() and steady.is_idle())
    assert steady.stats()["pages"]["free"] == 128

    decode.start()
    decode.wait()
    eventually(lambda: decode.stats()["prefill_workers"] == 2)
    with traffic(decode, expected) as results:
        eventually(lambda: doomed.stats()["running"])
        doomed.process.terminate()
        doomed.process.wait(30)
    assert set(results) == {True}
    for worker, number in ((decode, signal.SIGTERM), (steady, signal.SIGINT)):
        worker.process.send_signal(number)
        assert worker.process.wait(30) == 0 and "read back only zeros" in worker.log.read_text()


def test_a_long_chain_of_references_does_not_end_the_process(tmp_path, cleanup):
    (worker := Worker(cleanup, tmp_path, MODEL, "--kv-tokens", 256)).wait()
    for links, statuses in ((2400, (200, 400)), (30_000, (400,))):
        chain = {f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(links)}
        schema = {"$ref": "#/$defs/d0", "$defs": chain | {f"d{links}": {"type": "null"}}}
        wanted = {"type": "json_schema", "json_schema": {"schema": schema}}
        assert complete(worker, [1], 2, response_format=wanted).status_code in statuses
    assert complete(worker, [1], 2).status_code == 200


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--role decode --api-key k", "go together"),
        ("--prefill http://127.0.0.1:1 --api-key k", "go together"),
        ("--role prefill", "--api-key"),
        ("--role decode --api-key k --prefill prefill-0", "takes URLs"),
        ("--role prefill --api-key k --transfer-host 0.0.0.0", "one interface"),
        ("stray", "unexpected"),
    ],
)
def test_options_that_cannot_work_are_refused(tiny, flags, reason):
    done = cachewall("backend", "--model", tiny[0], "--port", 0, *flags.split())
    assert done.returncode == 2 and reason in done.stderr
