"""The backend, through its HTTP server, against `transformers` in fp32 on the same CPU.

The two take turns within each round, so that a busy neighbour slows both. A ratio is the median over rounds.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import httpx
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
    target: float


CASES = [Case("Decode, one stream", 1, 8, 96, 2.5), Case("16 streams, 128 in and 64 out", 16, 128, 64, 1.5)]


def run_backend(client: httpx.Client, prompts: list[list[int]], count: int) -> list[str]:
    def stream(prompt: list[int]) -> str:
        body = {"model": MODEL, "prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True}
        with client.stream("POST", "/v1/completions", json=body | {"stream": True}) as reply:
            events = [line[6:] for line in reply.raise_for_status().iter_lines() if line.startswith("data: {")]
        return "".join(json.loads(event)["choices"][0]["text"] for event in events)

    with ThreadPoolExecutor(len(prompts)) as callers:
        return list(callers.map(stream, prompts))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    reference = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    reference.generation_config.eos_token_id = None

    def run_reference(prompts: list[list[int]], count: int) -> list[str]:
        ids = torch.tensor(prompts)
        out = reference.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
        return tokenizer.batch_decode(out[:, ids.shape[1] :], skip_special_tokens=True)

    rng, port, missed = random.Random(0), free_port(), False
    url = f"http://127.0.0.1:{port}"
    command = [*CACHEWALL, "backend", "--model", MODEL, "--device", "cpu", "--port", port]
    with (
        tempfile.TemporaryDirectory() as folder,
        process(command, Path(folder) / "log"),
        httpx.Client(base_url=url, timeout=600) as client,
    ):
        eventually(lambda: status_of(f"{url}/readyz") == 200, timeout=300)
        runners = [lambda *args: run_backend(client, *args), run_reference]
        for run in runners:
            run([[100] * 8], 8)
        print(f"{describe()}, torch {torch.__version__}; tokens a second, prefill included\n")
        print("| | cachewall | transformers | Ratio (range) | Target | Same text |\n|---|--:|--:|--:|--:|--:|")
        for case in CASES:
            rates, same = [], 0
            for _ in range(rounds):
                prompts = [rng.choices(range(300, 30000), k=case.prompt_tokens) for _ in range(case.streams)]
                texts, pair = [], []
                for run in runners:
                    start = time.perf_counter()
                    texts.append(run(prompts, case.output_tokens))
                    pair.append(case.streams * case.output_tokens / (time.perf_counter() - start))
                rates.append(pair)
                same += sum(ours == theirs for ours, theirs in zip(*texts, strict=True))
            ours, theirs = (statistics.median(column) for column in zip(*rates, strict=True))
            ratios = sorted(a / b for a, b in rates)
            ratio = statistics.median(ratios)
            missed |= ratio < case.target
            print(
                f"| {case.name} | {ours:.1f} | {theirs:.1f} | {ratio:.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f}) "
                f"| {case.target} | {same} of {rounds * case.streams} |",
                flush=True,
            )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
