"""Models of any shape with random weights, and the checks of the GPU path. This needs only what the kernels do."""

import tempfile
import zlib
from functools import partial
from itertools import pairwise
from pathlib import Path

import tokenizers
import torch

from cachewall_backend.engine.capacity import Capacity
from cachewall_backend.engine.engine import Engine
from cachewall_backend.engine.request import Prompt, Request, SamplingParams
from cachewall_backend.memory.layout import BlockTable, PageRef, PublicPages, Span, pages_for
from cachewall_backend.memory.prefix import partition_for
from cachewall_backend.model.config import parse_config
from cachewall_backend.model.quantization import bits_for, quantize
from cachewall_backend.model.tokenizer import Tokenizer
from cachewall_backend.model.weights import Weights
from cachewall_backend.runners.base import Limits, Step
from cachewall_backend.runners.plain import PlainModel
from cachewall_backend.runners.selfcheck import find_mismatch

_KEYS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim vocab_size"


def shape_of(*sizes, **more):
    return {
        "model_type": "llama",
        "max_position_embeddings": 8192,
        **dict(zip(_KEYS.split(), sizes, strict=True)),
        **more,
    }


SHAPES = {
    "1B": shape_of(2048, 8192, 16, 32, 8, 64, 128256, tie_word_embeddings=True, rope_theta=500000),
    "8B": shape_of(4096, 14336, 32, 32, 8, 128, 128256, rope_theta=500000),
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SMALL = {
    "groups of three": shape_of(96, 128, 2, 6, 2, 32, 250),
    "a bias, and no groups": shape_of(64, 96, 1, 2, 2, 32, 250, model_type="qwen2"),
    "head norms": shape_of(64, 96, 1, 7, 1, 64, 250, model_type="qwen3"),
}
# Each has what the small ones lack. The first has three blocks of inputs, the last of them partial.
SPECIAL = {
    "split inputs": shape_of(64, 288, 1, 2, 1, 32, 40),
    "experts": shape_of(64, 64, 1, 2, 1, 32, 40, model_type="qwen3_moe", **EXPERTS),
    "a window and caps": shape_of(64, 32, 1, 2, 1, 96, 40, model_type="gemma2", sliding_window=40),
}
STEP_TOLERANCE = {torch.float16: 0.005, torch.bfloat16: 0.04}  # for the logits of a model of one or two layers


def random_tensor(name, size, device="cpu"):
    values = torch.randn(size, device=device, generator=torch.Generator(device).manual_seed(zlib.crc32(name.encode())))
    return (1 + 0.2 * values if len(size) == 1 else values * size[1] ** -0.5).half()


def random_weights(shape, device="cpu", bits=None):
    source = partial(random_tensor, device=device)
    quantized = bits and (lambda name, size: quantize(source(name, size), bits_for(name, bits)))
    return Weights(parse_config(shape, {}), source, quantized)


def engine_of(model, *capacity):
    with tempfile.TemporaryDirectory() as folder:
        tokenizers.Tokenizer(tokenizers.models.WordLevel({"x": 0}, "x")).save(f"{folder}/tokenizer.json")
        engine = Engine(model, Tokenizer(Path(folder), model.config.vocab_size), Capacity(*capacity))
    engine.scheduler.long_after_tokens = model.config.long_after_tokens
    return engine


def submit(engine, prompt, max_tokens, salt="salt", owner="", n=1, constraint=None, **sampling):
    """A greedy request, and the list that its outputs arrive in."""
    outputs = []
    partition = partition_for(salt, share_unsalted=False)
    settings = SamplingParams(**{"temperature": 0} | sampling)
    request = Request(
        [Prompt(list(prompt), max_tokens)], n, settings, partition, owner, outputs.append, constraint=constraint
    )
    engine.submit(request)
    return request, outputs


def run_until_idle(engine):
    for _ in range(5000):
        engine.step()
        if not engine.scheduler.running and not engine.scheduler.waiting:
            return
    raise AssertionError("the engine never went idle")


def gpu_model(shape, dtype, device, bits=None):
    from cachewall_backend.runners.gpu import GpuModel

    return GpuModel(PlainModel(random_weights(shape, device, bits), dtype, torch.device(device)))


def check_against_the_plain_path(model):
    problem = find_mismatch(model, model.plain, STEP_TOLERANCE[model.dtype])
    assert problem is None, problem


def check_each_kernel(model):
    from cachewall_backend.runners.kernel_check import find_wrong_kernel

    problem = find_wrong_kernel(model.plain)
    assert problem is None, problem


@torch.inference_mode()
def check_a_sequence_has_the_same_bits_however_it_is_computed(model, length=262, neighbours=2):
    """Compute a prompt whole. Then do it in chunks and token by token, in other pages and among other sequences."""
    tokens = [position * 37 % model.config.vocab_size for position in range(length)]
    pages = pages_for(length)
    runner = model.runner(Limits(2 * pages + neighbours, neighbours + 1, length, length))
    whole, in_parts = ([PageRef(page, 1) for page in range(first, 2 * pages, 2)] for first in (0, 1))
    expected = runner.run(Step([Span(b"a", whole, 0, length)], tokens)).logits.clone()

    ends = [length // 4, length - 8, length - 3, length - 2, length - 1, length]
    for turn, (start, end) in enumerate(pairwise([0, *ends])):
        others = [Span(b"b", [PageRef(2 * pages + each, 1)], turn // 2, turn // 2 + 1) for each in range(neighbours)]
        if turn % 2 == 0:
            others = []
        result = runner.run(Step([*others, Span(b"a", in_parts, start, end)], [1] * len(others) + tokens[start:end]))
        assert not result.faults.any()
    assert torch.equal(runner.store.data[:, 0 : 2 * pages : 2], runner.store.data[:, 1 : 2 * pages : 2])
    assert torch.equal(result.logits[-1], expected[0])


@torch.inference_mode()
def check_each_wrong_page_is_refused_alone_and_left_as_it_was(model):
    runner, own, other = model.runner(Limits(8, 4, 64, 64)), b"a" * 32, b"b" * 32
    full, partial, foreign, bystander, blank = (PageRef(page, page + 1) for page in range(5))
    filling = [Span(other, [bystander], 0, 1), Span(own, [full, partial], 0, 20), Span(other, [foreign], 0, 16)]
    assert not runner.run(Step(filling, [5] * 37)).faults.any()
    wrong = [
        ([foreign, partial], 20),
        ([full, foreign], 16),
        ([blank, partial], 20),
        ([full, partial], 21),
        ([full, partial], 19),
    ]
    wrong += [([PageRef(0, 9), partial], 20), ([PageRef(8, 1), partial], 20), ([PageRef(-4, 1), partial], 20)]
    for turn, (table, start) in enumerate(wrong):
        data, stamps, length = runner.store.data.clone(), runner.store.stamps.clone(), 1 + turn % 2 * 2
        spans = [Span(other, [bystander], 1 + turn, 2 + turn), Span(own, table, start, start + length)]
        assert runner.run(Step(spans, [5] * (1 + length))).faults.tolist() == [0, 1], (table, start)
        untouched = [page for page in range(8) if page != bystander.page]
        assert torch.equal(runner.store.data[:, untouched], data[:, untouched])
        assert torch.equal(runner.store.stamps[untouched], stamps[untouched])
    assert not runner.run(Step([Span(own, [full, partial], 20, 21)], [5])).faults.any()


@torch.inference_mode()
def check_a_public_page_is_read_only_as_its_own_prefix_and_never_written(model):
    runner, public = model.runner(Limits(8, 4, 64, 64)), PublicPages(b"p" * 32, 1)
    shared, private, *blank = (PageRef(page, page + 1) for page in range(8))

    def is_refused(partition, table, start, pages):
        return bool(runner.run(Step([Span(partition, table, start, start + 1, pages)], [5])).faults.any())

    assert not runner.run(Step([Span(b"a" * 32, [shared, private], 0, 32, public)], [5] * 32)).faults.any()
    assert not is_refused(b"b" * 32, [shared, blank[0]], 16, public)
    assert is_refused(b"a" * 32, [shared, blank[1]], 16, PublicPages())
    assert is_refused(b"b" * 32, [shared, blank[2]], 16, PublicPages(b"q" * 32, 1))
    assert is_refused(b"b" * 32, [shared, private, blank[3]], 32, public._replace(pages=2))
    assert is_refused(b"a" * 32, [shared], 15, public)


@torch.inference_mode()
def check_no_page_of_a_refused_span_is_read(model):
    """Its pages hold NaN, which would reach the logits even with a weight of 0. The wrong one is far into the table."""
    pages = 600
    runner = model.runner(Limits(pages + 1, 2, 64, pages * 16))
    table = [PageRef(page, 1) for page in range(pages + 1)]
    start = pages * 16 - 3
    runner.store.data.fill_(torch.nan)
    runner.store.record_write(Span(b"a", table, 0, start))
    runner.store.record_write(Span(b"b", table, (pages - 2) * 16, (pages - 1) * 16))
    for length in (1, 3):
        result = runner.run(Step([Span(b"a", table, start, start + length)], [5] * length))
        assert result.faults.all() and result.logits.isfinite().all()

    runner.store.record_write(Span(b"a", table, 0, pages * 16))
    too_long = Span(b"a", table, pages * 16, pages * 16 + 1)
    assert runner.run(Step([too_long], [5])).faults.all()
    assert runner.store.data.isnan().all()


def check_the_engine_fails_only_the_request_with_a_foreign_page(model):
    engine = engine_of(model, 256, 64, 4, 4, 32)
    (_, victim), (_, thief) = (
        submit(engine, range(20), 4, salt, logprobs=1, temperature=1, top_p=0.9) for salt in "ab"
    )
    while not thief:
        engine.step()
    first, second = engine.scheduler.running
    second.block_table = BlockTable([first.block_table[0], *second.block_table[1:]])
    run_until_idle(engine)
    assert (len(victim), len(thief), thief[-1].code) == (4, 2 + engine.overlaps, "kv_ownership_violation")
    assert int(engine.store.data.any(dim=(0, 2, 3)).sum()) == engine.scheduler.pool.counts().cached == 1


def check_overlapped_steps_give_the_same_outputs(model):
    def outputs_of(overlaps):
        engine = engine_of(model, 64, 32, 2, 0, 16)
        engine.overlaps = overlaps
        _, short = submit(engine, [9, 8], 2, "a", logprobs=1)
        _, long = submit(engine, range(15), 3, "b", temperature=1, seed=1, repetition_penalty=1.5, logprobs=1)
        run_until_idle(engine)
        return short, long

    short, long = outputs_of(overlaps=True)
    assert (len(short), len(long)) == (2, 3) and (short, long) == outputs_of(overlaps=False)


CHECKS = [
    check_against_the_plain_path,
    check_overlapped_steps_give_the_same_outputs,
    check_each_wrong_page_is_refused_alone_and_left_as_it_was,
    check_a_public_page_is_read_only_as_its_own_prefix_and_never_written,
    check_no_page_of_a_refused_span_is_read,
    check_the_engine_fails_only_the_request_with_a_foreign_page,
]
