"""Compare the backend's speed with that of llama.cpp, vLLM and `transformers` on the same CPU.

The servers are called over HTTP. The engines take turns within each round, so that a busy moment of the machine slows
them all. A ratio is the median over the rounds.
"""

import argparse
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from benchmarks.backend_engines import VLLM_ARGS, VLLM_ENV, ServerEngine, TransformersEngine
from benchmarks.llama_cpp import FORMATS, LlamaCpp
from benchmarks.machine import describe
from cachewall_backend.engine.loading import load_engine
from cachewall_backend.settings import Settings
from tests.support.model import MODEL
from tests.support.servers import CACHEWALL


class Case(NamedTuple):
    """One row of the results."""

    name: str
    streams: int
    prompt_tokens: int
    output_tokens: int
    cached: bool = False  # The prompts have been sent before. Only the servers have a cache.


DECODE = Case("Decode, one stream", streams=1, prompt_tokens=8, output_tokens=96)
CASES = [
    Case("Prefill, 1,000 tokens", streams=1, prompt_tokens=1000, output_tokens=1),
    DECODE,
    Case("16 streams, 128 in and 64 out", streams=16, prompt_tokens=128, output_tokens=64),
    Case("First token on a 1,000-token hit", streams=1, prompt_tokens=1000, output_tokens=1, cached=True),
    Case("16 streams at 1,000 tokens, cached", streams=16, prompt_tokens=1000, output_tokens=64, cached=True),
]
POOL_BYTES = 2**30  # the backend's default
BANDWIDTH_BYTES = 2**30
OURS = {"none": "cachewall", "int8": "cachewall int8", "int4": "cachewall int4"}  # by `--quantization`
FORMAT_BESIDE = {name: FORMATS[quantization] for quantization, name in OURS.items()}  # llama.cpp's, for each of ours


def random_prompts(case: Case, rng: random.Random) -> list[list[int]]:
    """Return a prompt of random ordinary tokens for each stream."""
    return [rng.choices(range(300, 30000), k=case.prompt_tokens) for _ in range(case.streams)]


def memory_bandwidth() -> float:
    """Return the bytes a second at which all cores together can sum a large array, at best."""
    values = torch.ones(BANDWIDTH_BYTES // 4)
    return BANDWIDTH_BYTES / min(timeit.repeat(values.sum, number=1, repeat=8))


def run_case(case: Case, engines: dict, llama_cpp: LlamaCpp | None, rounds: int, rng: random.Random) -> dict:
    """Time one case on each engine, and print its rows. Returns each engine's seconds in each round."""
    prompts = random_prompts(case, rng)
    if case.cached:
        llama_cpp = None
        engines = {name: engine for name, engine in engines.items() if name != "transformers"}
        for engine in engines.values():
            with engine.turn():
                engine.generate(prompts, 1)

    seconds = defaultdict(list)
    same_texts = 0
    reference = list(engines)[-1]
    for round_number in range(rounds):
        if round_number > 0 and not case.cached:
            prompts = random_prompts(case, rng)
        texts = {}
        for name, engine in engines.items():
            with engine.turn():
                started = time.perf_counter()
                texts[name] = engine.generate(prompts, case.output_tokens)
                seconds[name].append(time.perf_counter() - started)
            if llama_cpp and name in FORMAT_BESIDE:
                sizes = case.streams, case.prompt_tokens, case.output_tokens
                seconds[f"llama.cpp {FORMAT_BESIDE[name]}"].append(llama_cpp.seconds(FORMAT_BESIDE[name], *sizes))
        same_texts += sum(ours == theirs for ours, theirs in zip(texts["cachewall"], texts[reference], strict=True))

    print(case.name)
    if reference not in FORMAT_BESIDE:
        print(f"  Unquantized, {same_texts} of our {rounds * case.streams} texts were those of {reference}")
    for name in seconds:
        print(f"  {name}: {figure_of(case, seconds[name])}{ratios_of(name, seconds)}", flush=True)
    return seconds


def figure_of(case: Case, seconds: list[float]) -> str:
    """Return one engine's tokens a second, or its time if the case is about that."""
    median_s = statistics.median(seconds)
    if case.output_tokens > 1:
        return f"{case.streams * case.output_tokens / median_s:.1f}"
    if case.cached:
        return f"{median_s * 1000:.0f} ms"
    return f"{case.streams * case.prompt_tokens / median_s:.1f}"


def ratios_of(name: str, seconds: dict[str, list[float]]) -> str:
    """Return how many times as fast as a peer the backend was, in each of its formats."""
    if name in FORMAT_BESIDE:
        return ""
    cells = []
    for ours in FORMAT_BESIDE:
        ratios = [theirs / own for theirs, own in zip(seconds[name], seconds[ours], strict=True)]
        cells.append(f"{ours} {statistics.median(ratios):.2f}x")
    return f" ({', '.join(cells)})"


def weight_bytes(model: str, quantization: str) -> int:
    """Return the size of the backend's weights in memory."""
    engine = load_engine(Settings(model, kv_tokens=32, device="cpu", quantization=quantization))
    return sum(weight.nbytes for weight in engine.model.weights())


def print_memory(model: str, engines: dict, decode_seconds: dict[str, list[float]], bandwidth: float) -> None:
    """Print each backend's start and memory, and the share of the bandwidth that its decoding of one stream uses."""
    script = "import psutil, torch; print(psutil.Process().memory_info().rss)"
    torch_bytes = int(subprocess.check_output([sys.executable, "-c", script]))
    print(f"Memory bandwidth: {bandwidth / 1e9:.1f} GB/s")
    for quantization, name in OURS.items():
        size = weight_bytes(model, quantization)
        rest = psutil.Process(engines[name].pid).memory_info().rss - torch_bytes - POOL_BYTES
        row = f"{name}: ready in {engines[name].ready_s:.1f} s; weights {size / 1e6:.0f} MB"
        row += f", of {rest / 1e6:.0f} MB beyond torch and the pool"
        if decode_seconds:
            steps_per_s = DECODE.output_tokens / statistics.median(decode_seconds[name])
            row += f"; one stream reads them at {size * steps_per_s / bandwidth:.0%} of the bandwidth"
        print(row)


def main() -> None:
    """Start the engines, warm them up, and run the chosen cases."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER", help="the folder with llama.cpp's programs")
    parser.add_argument("--vllm", metavar="PYTHON", help="the Python of an environment that has vLLM for the CPU")
    parser.add_argument("--no-transformers", action="store_true", help="leave out the slowest peer")
    parser.add_argument("--only", default="", metavar="REGEX", help="run only the rows whose names match this")
    options = parser.parse_args()
    model = options.model
    print(f"{describe()}, torch {torch.__version__}; {model}; tokens a second, prefill included")
    with ExitStack() as stack:
        engines = {}
        for quantization, name in OURS.items():
            command = [*CACHEWALL, "backend", "--device", "cpu", "--quantization", quantization]
            engines[name] = ServerEngine(stack, model, command, "/readyz", {})
        if options.vllm:
            engines["vLLM"] = ServerEngine(stack, model, [options.vllm, *VLLM_ARGS], "/health", VLLM_ENV)
        if not options.no_transformers:
            engines["transformers"] = TransformersEngine(model)
        llama_cpp = None
        if options.llama_cpp:
            llama_cpp = LlamaCpp(options.llama_cpp, model, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        for engine in engines.values():
            with engine.turn():
                engine.generate([[100] * 40] * 2, 8)

        rng = random.Random(0)
        seconds = {}
        bandwidths = [memory_bandwidth()]
        for case in CASES:
            if re.search(options.only, case.name):
                seconds[case] = run_case(case, engines, llama_cpp, options.rounds, rng)
                bandwidths.append(memory_bandwidth())
        print_memory(model, engines, seconds.get(DECODE, {}), statistics.median(bandwidths))


if __name__ == "__main__":
    main()
