"""llama.cpp's own programs, as a peer of the backend. docs/benchmarks.md says how to build them."""

import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import torch

from tests.support.llama import write_gguf

FORMATS = {"none": "F16", "int8": "Q8_0", "int4": "Q4_0"}  # by our `--quantization`


class Quality(NamedTuple):
    """How a model predicts a text, and how near that is to the same model in fp32."""

    perplexity: float
    divergence: float  # Kullback and Leibler's, from fp32
    same_top_token: float  # a share


class LlamaCpp:
    """A folder of llama.cpp's programs, and a model converted for them."""

    def __init__(self, programs: Path, model: str, work: Path) -> None:
        self._programs = programs
        self._work = work
        write_gguf(self._file("F32"), model)
        for name in FORMATS.values():
            self._run("llama-quantize", self._file("F32"), self._file(name), name)

    def seconds(self, name: str, streams: int, prompt_tokens: int, output_tokens: int) -> float:
        """Time the prefill and the decoding of random prompts, with no HTTP and no sampling."""
        sizes = ["-npl", streams, "-npp", prompt_tokens, "-ntg", output_tokens - 1]  # The prefill gives the first.
        context = ["-c", streams * (prompt_tokens + output_tokens + 256), "--output-format", "jsonl"]
        output = self._run_model("llama-batched-bench", name, *sizes, *context)
        times = dict(re.findall(r'"(t_pp|t_tg)": ([\d.]+)', output))
        return float(times["t_pp"]) + float(times["t_tg"])

    def qualities(self, text: str, chunks: int, chunk_tokens: int) -> dict[str, Quality]:
        """Score the second half of each of a text's first chunks, in fp32 and in each quantized format."""
        (self._work / "text").write_text(text)
        options = ["-f", self._work / "text", "-c", chunk_tokens, "--chunks", chunks, "--no-escape"]
        options += ["--kl-divergence-base", self._work / "logits"]
        output = self._run_model("llama-perplexity", "F32", *options)
        results = {"F32": Quality(_number_after("Final estimate: PPL =", output), 0, 1)}
        for name in ("Q8_0", "Q4_0"):
            output = self._run_model("llama-perplexity", name, *options, "--kl-divergence")
            results[name] = Quality(
                perplexity=_number_after(r"Mean PPL\(Q\) +:", output),
                divergence=_number_after("Mean +KLD:", output),
                same_top_token=_number_after("Same top p:", output) / 100,
            )
        return results

    def _file(self, name: str) -> Path:
        return self._work / f"{name}.gguf"

    def _run_model(self, program: str, name: str, *arguments: object) -> str:
        return self._run(program, "-m", self._file(name), "-t", torch.get_num_threads(), *arguments)

    def _run(self, program: str, *arguments: object) -> str:
        command = [self._programs / program, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=3600, check=False)
        if done.returncode:
            raise SystemExit(f"{program} failed: {done.stderr[-2000:]}")
        return done.stdout + done.stderr


def _number_after(pattern: str, output: str) -> float:
    return float(re.search(pattern + r" *(-?[\d.]+)", output)[1])
