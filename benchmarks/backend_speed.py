"""The backend against vLLM and `transformers`, all in fp32 on the same CPU, the servers through HTTP.

They take turns within each round, so that a busy neighbour slows all. A ratio is the median over rounds.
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
from contextlib import ExitStack, contextmanager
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
    name: str
    streams: int
    prompt_tokens: int
    output_tokens: int
    targets: dict[str, float]
    warm: bool = False  # The prompts have been sent before. Only the servers have a cache.


CASES = [
    Case("Prefill, 1,000 tokens", 1, 1000, 1, {"vLLM": 1.1, "transformers": 1.5}),
    Case("Decode, one stream", 1, 8, 96, {"vLLM": 2.2, "transformers": 3.5}),
    Case("16 streams, 128 in and 64 out", 16, 128, 64, {"vLLM": 1.2, "transformers": 2.1}),
    Case("First token on a 1,000-token hit", 1, 1000, 1, {"vLLM": 3}, warm=True),
    Case("16 streams at 1,000 tokens, cached", 16, 1000, 64, {}, warm=True),
]
VLLM_ENV = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "2",
    # By default it sets a core aside, which would halve it on a machine with two.
    "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, range(torch.get_num_threads()))),
}


class Served:
    """Stopped except during its turn, since an idle engine may spin."""

    def __init__(self, stack: ExitStack, command: list, health: str, env: dict[str, str]) -> None:
        log, port = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "log", free_port()
        started = time.perf_counter()
        child = stack.enter_context(
            process([*command, "--model", MODEL, "--port", port], log, env=os.environ | env, start_new_session=True)
        )
        self.pid, self.client = (
            child.pid,
            stack.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=900)),
        )
        eventually(
            lambda: child.poll() is not None or status_of(f"http://127.0.0.1:{port}{health}") == 200, timeout=900
        )
        if child.poll() is not None:
            sys.exit(log.read_text()[-3000:])
        self.ready_s = time.perf_counter() - started
        stack.callback(os.killpg, self.pid, signal.SIGCONT)
        os.killpg(self.pid, signal.SIGSTOP)

    @contextmanager
    def turn(self):
        os.killpg(self.pid, signal.SIGCONT)
        time.sleep(0.2)
        yield
        os.killpg(self.pid, signal.SIGSTOP)

    def generate(self, prompts: list[list[int]], count: int) -> list[str]:
        def stream(prompt: list[int]) -> str:
            body = {"model": MODEL, "prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True}
            with self.client.stream(
                "POST", "/v1/completions", json=body | {"stream": True, "cache_salt": "one"}
            ) as reply:
                events = [line[6:] for line in reply.raise_for_status().iter_lines() if line.startswith("data: {")]
            return "".join(json.loads(event)["choices"][0]["text"] for event in events)

        with ThreadPoolExecutor(len(prompts)) as callers:
            return list(callers.map(stream, prompts))


class Reference:
    turn = ExitStack

    def __init__(self) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        self.model.generation_config.eos_token_id = None

    def generate(self, prompts: list[list[int]], count: int) -> list[str]:
        ids = torch.tensor(prompts)
        out = self.model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
        return self.tokenizer.batch_decode(out[:, ids.shape[1] :], skip_special_tokens=True)


def measure(case: Case, engines: dict, rounds: int, rng: random.Random) -> bool:
    """Prints a row, and returns whether its targets hold."""
    engines = {name: engine for name, engine in engines.items() if not (case.warm and name == "transformers")}
    seconds, same, prompts = {name: [] for name in engines}, 0, None
    for number in range(rounds):
        if not (case.warm and prompts):
            prompts = [rng.choices(range(300, 30000), k=case.prompt_tokens) for _ in range(case.streams)]
        texts = []
        for name, engine in engines.items():
            with engine.turn():
                if case.warm and not number:
                    engine.generate(prompts, 1)
                started = time.perf_counter()
                texts.append(engine.generate(prompts, case.output_tokens))
                seconds[name].append(time.perf_counter() - started)
        same += sum(map(str.__eq__, texts[0], texts[-1]))
    tokens = case.streams * (case.prompt_tokens if case.output_tokens == 1 else case.output_tokens)
    cells, holds = [], True
    for name, own in seconds.items():
        ratio, middle = statistics.median(map(float.__truediv__, own, seconds["cachewall"])), statistics.median(own)
        figure = f"{middle * 1000:.0f} ms" if case.warm and case.output_tokens == 1 else f"{tokens / middle:.1f}"
        cells.append(
            f"{name} {figure}" + (f" ({ratio:.2f}x, target {case.targets.get(name, 'none')})" * (name != "cachewall"))
        )
        holds &= ratio >= case.targets.get(name, 0)
    print(f"{case.name}: {'; '.join(cells)}; same text as the last, {same} of {rounds * case.streams}", flush=True)
    return holds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--vllm", metavar="PYTHON", help="the Python of an environment that has vLLM for the CPU")
    parser.add_argument("--only", default="", metavar="TEXT", help="the rows whose names have it")
    options = parser.parse_args()
    print(f"{describe()}, torch {torch.__version__}; tokens a second, prefill included")
    with ExitStack() as stack:
        ours = Served(stack, [*CACHEWALL, "backend", "--device", "cpu"], "/readyz", {})
        engines = {"cachewall": ours}
        if options.vllm:
            command = [
                options.vllm,
                "-m",
                "vllm.entrypoints.openai.api_server",
                "--host",
                "127.0.0.1",
                "--dtype",
                "float32",
            ]
            engines["vLLM"] = Served(stack, command, "/health", VLLM_ENV)
        engines["transformers"], rng = Reference(), random.Random(0)
        for engine in engines.values():
            with engine.turn():
                engine.generate([[100] * 40] * 2, 8)
        holds = [measure(case, engines, options.rounds, rng) for case in CASES if options.only in case.name]
        bare = "import psutil, torch; print(psutil.Process().memory_info().rss)"
        own_bytes = psutil.Process(ours.pid).memory_info().rss - int(
            subprocess.check_output([sys.executable, "-c", bare])
        )
        needed = 2 * engines["transformers"].model.num_parameters() + 2**30
        print(f"Ready in {ours.ready_s:.1f} s. Memory beyond torch's: {own_bytes / needed:.2f} times weights and pool")
    return int(not all(holds))


if __name__ == "__main__":
    sys.exit(main())
