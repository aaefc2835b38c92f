"""Measure what `--quantization` loses against fp32, and what llama.cpp's Q8_0 and Q4_0 lose on the same tokens.

The text is Python's own language reference. It is cut into chunks, and the second half of each is scored, as
`llama-perplexity` does.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.llama_cpp import LlamaCpp, Quality
from benchmarks.machine import describe
from cachewall_backend.engine.loading import load_engine
from cachewall_backend.memory.layout import PageRef, Span, pages_for
from cachewall_backend.runners.base import Step
from cachewall_backend.settings import Settings
from tests.support.model import MODEL

CHUNK_TOKENS = 512
FIRST_SCORED = CHUNK_TOKENS // 2  # the position whose logits are the first to be scored


def reference_logprobs(model: str, chunks: torch.Tensor) -> torch.Tensor:
    """Return the log probabilities of `transformers` in fp32, by chunk and scored position."""
    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    logits = [reference(chunk[None, :-1], logits_to_keep=FIRST_SCORED - 1).logits for chunk in chunks]
    return torch.cat([part.log_softmax(2) for part in logits])


def backend_logprobs(model: str, quantization: str, chunks: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield the backend's log probabilities for each scored position, with all the chunks decoding side by side."""
    settings = Settings(model, kv_tokens=chunks.numel(), max_running=len(chunks), quantization=quantization)
    runner = load_engine(settings).runner
    pages = pages_for(CHUNK_TOKENS)
    tables = [[PageRef(number * pages + page, 1) for page in range(pages)] for number in range(len(chunks))]
    for table, chunk in zip(tables, chunks, strict=True):
        runner.run(Step([Span(b"", table, 0, FIRST_SCORED)], chunk[:FIRST_SCORED].tolist()))
    for position in range(FIRST_SCORED, CHUNK_TOKENS - 1):
        step = Step([Span(b"", table, position, position + 1) for table in tables], chunks[:, position].tolist())
        yield runner.run(step).logits.float().cpu().log_softmax(1)


def quality_of(logprobs: Iterator[torch.Tensor], reference: torch.Tensor, chunks: torch.Tensor) -> Quality:
    """Compare log probabilities, position by position, with the text and with the reference."""
    rows = []
    for index, ours in enumerate(logprobs):
        theirs = reference[:, index]
        surprise = -ours.gather(1, chunks[:, FIRST_SCORED + index + 1, None]).mean()
        divergence = (theirs.exp() * (theirs - ours)).sum(1).mean()
        rows.append([surprise, divergence, (ours.argmax(1) == theirs.argmax(1)).float().mean()])
    surprise, divergence, same_top_token = torch.tensor(rows).double().mean(0)
    return Quality(float(surprise.exp()), float(divergence), float(same_top_token))


def show(name: str, quality: Quality) -> None:
    """Print one row."""
    perplexity, divergence, same = quality
    print(f"{name}: perplexity {perplexity:.3f}, divergence {divergence:.5f}, same top token {same:.2%}", flush=True)


@torch.inference_mode()
def main() -> None:
    """Score the text with each format."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--chunks", type=int, default=32)
    parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER", help="the folder with llama.cpp's programs")
    options = parser.parse_args()
    text = " ".join(" ".join(topics.values()).split())[: options.chunks * CHUNK_TOKENS * 8]
    tokens = AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt").input_ids[0]
    chunks = tokens[: options.chunks * CHUNK_TOKENS].view(options.chunks, CHUNK_TOKENS)
    print(f"{describe()}; {options.model}, {options.chunks * (FIRST_SCORED - 1)} tokens scored")

    reference = reference_logprobs(options.model, chunks)
    show("transformers, fp32", quality_of(iter(reference.unbind(1)), reference, chunks))
    for quantization in ("int8", "int4"):
        logprobs = backend_logprobs(options.model, quantization, chunks)
        show(f"cachewall, {quantization}", quality_of(logprobs, reference, chunks))
    if options.llama_cpp:
        with tempfile.TemporaryDirectory() as work:
            peer = LlamaCpp(options.llama_cpp, options.model, Path(work))
            for name, quality in peer.qualities(text, options.chunks, CHUNK_TOKENS).items():
                show(f"llama.cpp, {name}", quality)


if __name__ == "__main__":
    main()
