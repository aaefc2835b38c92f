"""Compare the backend's speed with that of vLLM and `transformers`, all in fp32 on the same CPU.

The two servers are called over HTTP. The engines take turns within each round, so that a busy moment of the machine
slows them all. A ratio is the median over the rounds.
"""

import argparse
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.machine import describe
from tests.support.model import MODEL
from tests.support.servers import CACHEWALL, eventually, free_port, process, status_of


class Case(NamedTuple):
    """One row of the results."""

    name: str
    streams: int
    prompt_tokens: int
    output_tokens: int
    cached: bool = False  # The prompts have been sent before. Only the servers have a cache.


CASES = [
    Case("Prefill, 1,000 tokens", streams=1, prompt_tokens=1000, output_tokens=1),
    Case("Decode, one stream", streams=1, prompt_tokens=8, output_tokens=96),
    Case("16 streams, 128 in and 64 out", streams=16, prompt_tokens=128, output_tokens=64),
    Case("First token on a 1,000-token hit", streams=1, prompt_tokens=1000, output_tokens=1, cached=True),
    Case("16 streams at 1,000 tokens, cached", streams=16, prompt_tokens=1000, output_tokens=64, cached=True),
]
VLLM_ARGS = ["-m", "vllm.entrypoints.openai.api_server", "--host", "127.0.0.1", "--dtype", "float32"]
VLLM_ENV = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "2",
    # By default vLLM sets a core aside, which would halve its speed on a machine with two.
    "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, range(torch.get_num_threads()))),
}
POOL_BYTES = 2**30  # the backend's default
BYTES_PER_WEIGHT = 2


class ServerEngine:
    """An inference server in a process of its own. It is paused except during its turn, since an idle one may spin."""

    def __init__(self, stack: ExitStack, command: list, health_path: str, env: dict[str, str]) -> None:
        log = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "log"
        port = free_port()
        url = f"http://127.0.0.1:{port}"
        command = [*command, "--model", MODEL, "--port", port]

        started = time.perf_counter()
        child = stack.enter_context(process(command, log, env=os.environ | env, start_new_session=True))
        eventually(lambda: child.poll() is not None or status_of(url + health_path) == 200, timeout=900)
        if child.poll() is not None:
            sys.exit(log.read_text()[-3000:])
        self.ready_s = time.perf_counter() - started

        self.pid = child.pid
        self._client = stack.enter_context(httpx.Client(base_url=url, timeout=900))
        stack.callback(os.killpg, self.pid, signal.SIGCONT)  # A paused process cannot handle SIGTERM.
        os.killpg(self.pid, signal.SIGSTOP)

    @contextmanager
    def turn(self):
        """Let the server run until the block ends."""
        os.killpg(self.pid, signal.SIGCONT)
        time.sleep(0.2)
        yield
        os.killpg(self.pid, signal.SIGSTOP)

    def generate(self, prompts: list[list[int]], output_tokens: int) -> list[str]:
        """Stream all the prompts at once, and return the text of each reply."""
        with ThreadPoolExecutor(len(prompts)) as callers:
            return list(callers.map(lambda prompt: self._stream(prompt, output_tokens), prompts))

    def _stream(self, prompt: list[int], output_tokens: int) -> str:
        body = {
            "model": MODEL,
            "prompt": prompt,
            "max_tokens": output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "cache_salt": "one",
        }
        text = ""
        with self._client.stream("POST", "/v1/completions", json=body) as reply:
            reply.raise_for_status()
            for line in reply.iter_lines():
                if line.startswith("data: {"):
                    event = json.loads(line.removeprefix("data: "))
                    text += event["choices"][0]["text"]
        return text


class TransformersEngine:
    """The `transformers` library, in this process."""

    def __init__(self) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        self.model.generation_config.eos_token_id = None

    def turn(self):
        """Do nothing, since the library runs only while it is called."""
        return nullcontext()

    def generate(self, prompts: list[list[int]], output_tokens: int) -> list[str]:
        """Run all the prompts as one batch, and return the text of each reply."""
        ids = torch.tensor(prompts)
        mask = torch.ones_like(ids)
        sequences = self.model.generate(ids, attention_mask=mask, max_new_tokens=output_tokens, do_sample=False)
        return self.tokenizer.batch_decode(sequences[:, ids.shape[1] :], skip_special_tokens=True)


def random_prompts(case: Case, rng: random.Random) -> list[list[int]]:
    """Return a prompt of random ordinary tokens for each stream."""
    return [rng.choices(range(300, 30000), k=case.prompt_tokens) for _ in range(case.streams)]


def run_case(case: Case, engines: dict, rounds: int, rng: random.Random) -> None:
    """Time one case on each engine, and print its row.

    The row also says how many of our texts were the same as those of the last engine.
    """
    prompts = random_prompts(case, rng)
    if case.cached:
        engines = {name: engine for name, engine in engines.items() if name != "transformers"}
        for engine in engines.values():
            with engine.turn():
                engine.generate(prompts, 1)

    seconds = {name: [] for name in engines}
    same_texts = 0
    for round_number in range(rounds):
        if round_number > 0 and not case.cached:
            prompts = random_prompts(case, rng)
        texts = []
        for name, engine in engines.items():
            with engine.turn():
                started = time.perf_counter()
                texts.append(engine.generate(prompts, case.output_tokens))
                seconds[name].append(time.perf_counter() - started)
        same_texts += sum(ours == theirs for ours, theirs in zip(texts[0], texts[-1], strict=True))

    cells = "; ".join(format_cell(case, name, seconds) for name in engines)
    print(f"{case.name}: {cells}; same text as the last, {same_texts} of {rounds * case.streams}", flush=True)


def format_cell(case: Case, name: str, seconds: dict[str, list[float]]) -> str:
    """Return one engine's figure and, for a peer, how many times as fast the backend was."""
    median_s = statistics.median(seconds[name])
    if case.output_tokens > 1:
        figure = f"{case.streams * case.output_tokens / median_s:.1f}"
    elif case.cached:
        figure = f"{median_s * 1000:.0f} ms"
    else:
        figure = f"{case.streams * case.prompt_tokens / median_s:.1f}"
    if name == "cachewall":
        return f"{name} {figure}"
    ratios = [theirs / ours for theirs, ours in zip(seconds[name], seconds["cachewall"], strict=True)]
    return f"{name} {figure} ({statistics.median(ratios):.2f}x)"


def memory_ratio(backend: ServerEngine, weight_count: int) -> float:
    """Return the backend's memory, less that of a bare torch, as a multiple of its weights and its pool."""
    script = "import psutil, torch; print(psutil.Process().memory_info().rss)"
    torch_bytes = int(subprocess.check_output([sys.executable, "-c", script]))
    backend_bytes = psutil.Process(backend.pid).memory_info().rss
    return (backend_bytes - torch_bytes) / (BYTES_PER_WEIGHT * weight_count + POOL_BYTES)


def main() -> None:
    """Start the engines, warm them up, and run the chosen cases."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--vllm", metavar="PYTHON", help="the Python of an environment that has vLLM for the CPU")
    parser.add_argument("--only", default="", metavar="TEXT", help="run only the rows whose names contain this")
    options = parser.parse_args()
    print(f"{describe()}, torch {torch.__version__}; tokens a second, prefill included")
    with ExitStack() as stack:
        backend = ServerEngine(stack, [*CACHEWALL, "backend", "--device", "cpu"], "/readyz", {})
        engines = {"cachewall": backend}
        if options.vllm:
            engines["vLLM"] = ServerEngine(stack, [options.vllm, *VLLM_ARGS], "/health", VLLM_ENV)
        engines["transformers"] = TransformersEngine()
        for engine in engines.values():
            with engine.turn():
                engine.generate([[100] * 40] * 2, 8)

        rng = random.Random(0)
        for case in CASES:
            if options.only in case.name:
                run_case(case, engines, options.rounds, rng)
        memory = memory_ratio(backend, engines["transformers"].model.num_parameters())
        print(f"Ready in {backend.ready_s:.1f} s. Memory beyond torch's: {memory:.2f} times weights and pool")


if __name__ == "__main__":
    main()
