"""The host's time for a step of decoding, measured with a runner that computes nothing.

It is the CPU time of the engine's thread in `Engine.step`: scheduling, the check for two writers, packing the step for
the device, every call that the sampler makes to torch, detokenizing with two stop strings, and handing each output to
a list. The logits are of 8 tokens and on the CPU, so that the sampler's arithmetic, which is the device's, is small.
"""

import argparse
import random
import statistics
import time
from typing import NamedTuple

import torch

from benchmarks.machine import describe
from cachewall_backend.memory.stamps import write_violations
from cachewall_backend.memory.store import KVStore, OwnershipError, StepAccess
from cachewall_backend.model.config import parse_config
from cachewall_backend.runners.base import Limits, Step, StepResult
from cachewall_backend.runners.gpu_store import StepBuffer
from tests.support.random_model import engine_of, shape_of, submit

VOCAB_SIZE = 8
OWNERS = 8
CHUNK_TOKENS = 2048
TILE_TOKENS = 16
STEPS_IN_A_ROUND = 16  # Every sequence fills one page in it.
SAMPLINGS = {
    "greedy": {},
    "top-p": {"temperature": 0.7, "top_p": 0.9},
    "top-p and repetition_penalty": {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1},
}


class Case(NamedTuple):
    """What is decoding."""

    batch: int
    context_tokens: int
    like_gpu: bool  # If not, the stamps are checked on the host, and steps are not overlapped.
    waiting: int = 0  # requests that wait for a running one to end


class NullModel:
    """A model whose runner does the host's work for a step, and nothing else."""

    config = parse_config(shape_of(2, 2, 1, 1, 1, 2, VOCAB_SIZE), {})
    dtype = torch.float32
    device = torch.device("cpu")
    kernels = "none"

    def __init__(self, *, like_gpu: bool) -> None:
        self._like_gpu = like_gpu

    def runner(self, limits: Limits) -> "NullModel":
        self.store = KVStore(self.config.kv, limits.pages, self.dtype, self.device)
        self._inputs = StepBuffer(limits, self.device)
        self._logits = torch.randn(limits.sequences, VOCAB_SIZE)
        self._faults = torch.zeros(limits.sequences, dtype=torch.int32)
        return self

    def run(self, step: Step) -> StepResult:
        span_count = len(step.spans)
        if not self._like_gpu:
            StepAccess(self.store, step.spans).record_written()
            return StepResult(self._logits[:span_count])
        reasons = write_violations(step.spans)
        if reasons:
            raise OwnershipError(reasons)
        self._inputs.load(step, TILE_TOKENS, span_count)
        return StepResult(self._logits[:span_count], self._faults[:span_count])


def step_times_ms(case: Case, sampling: dict, rounds: int) -> list[float]:
    """Return the mean time of a step in each round."""
    output_tokens = rounds * STEPS_IN_A_ROUND + 1000
    max_model_len = case.context_tokens + output_tokens
    pool_tokens = 2 * case.batch * max_model_len
    model = NullModel(like_gpu=case.like_gpu)
    engine = engine_of(model, pool_tokens, max_model_len, case.batch, case.waiting, CHUNK_TOKENS)
    engine.overlaps = case.like_gpu
    engine.tokenizer.token_bytes = [b" word%d" % token for token in range(VOCAB_SIZE)]

    def add_request(number: int) -> list:
        owner = f"owner {number % OWNERS}"
        prompt = random.choices(range(VOCAB_SIZE), k=case.context_tokens - number % 16)
        return submit(engine, prompt, output_tokens, owner, owner, stop=("\nUser:", "###"), **sampling)[1]

    outputs = [add_request(number) for number in range(case.batch)]
    while not all(outputs):
        engine.step()
    for number in range(case.waiting):
        add_request(number)

    times_ms = []
    for _ in range(rounds):
        for delivered in outputs:
            delivered.clear()
        started = time.thread_time()
        for _ in range(STEPS_IN_A_ROUND):
            engine.step()
        times_ms.append((time.thread_time() - started) * 1000 / STEPS_IN_A_ROUND)
        assert all(len(delivered) == STEPS_IN_A_ROUND for delivered in outputs)
    return times_ms


CASES = {
    "64 streams, 1,000 tokens": Case(64, 1000, like_gpu=True),
    "64 streams, 4,000 tokens": Case(64, 4000, like_gpu=True),
    "64 streams, 4,000 tokens, 64 waiting": Case(64, 4000, like_gpu=True, waiting=64),
    "One stream, 1,000 tokens, as on a CPU": Case(1, 1000, like_gpu=False),
}


def main() -> None:
    """Print the median of the rounds for each case, with the fastest round beside it."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=40)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)  # so that no work leaves the thread that is timed
    print(f"{describe()}; ms a step: the median round (the fastest)")
    for name, case in CASES.items():
        figures = []
        for sampling_name, sampling in SAMPLINGS.items():
            times_ms = step_times_ms(case, sampling, rounds)
            figures.append(f"{sampling_name} {statistics.median(times_ms):.2f} ({min(times_ms):.2f})")
        print(f"{name}: {', '.join(figures)}", flush=True)


if __name__ == "__main__":
    main()
