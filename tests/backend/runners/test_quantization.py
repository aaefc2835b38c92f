import json
import os
import random

import pytest
import torch
from huggingface_hub import constants

from cachewall_backend.engine.loading import load_engine
from cachewall_backend.errors import StartupError
from cachewall_backend.model import quantized_cache
from cachewall_backend.model.config import load_config
from cachewall_backend.model.quantization import dense, quantize
from cachewall_backend.runners import cpu, cpu_operations
from cachewall_backend.runners.plain import PlainModel
from cachewall_backend.runners.selfcheck import find_mismatch
from cachewall_backend.settings import Settings
from tests.backend.runners.test_invariance import samples_of
from tests.support.random_model import EXPERTS, SMALL, random_weights, run_until_idle, shape_of, submit
from tests.support.tiny import reference_tokens, tokens_of, write_tiny_model

SHAPES = {
    "dense": SMALL["groups of three"],
    "experts": shape_of(64, 96, 2, 4, 2, 32, 250, model_type="qwen3_moe", **EXPERTS),
    "tied, with output norms": shape_of(64, 96, 2, 4, 2, 32, 250, model_type="gemma2"),
}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    return tmp_path / "assets"


def load(folder, quantization):
    return load_engine(Settings(str(folder), kv_tokens=256, device="cpu", quantization=quantization))


def same_weights(first, second):
    return all(map(torch.equal, first.model.weights(), second.model.weights()))


@pytest.mark.parametrize(("bits", "name"), [(8, "Q8_0"), (4, "Q4_0")])
def test_rounding_loses_less_than_llama_cpps_at_the_same_size(bits, name):
    import gguf

    weight = torch.randn(64, 256, generator=torch.Generator().manual_seed(0)) ** 3 / 50
    weight[0] = 0
    kind = gguf.GGMLQuantizationType[name]
    packed = gguf.quantize(weight.numpy(), kind)
    ours = quantize(weight, bits)
    assert ours.values.nbytes + ours.scales.nbytes == packed.nbytes
    their_error = (torch.from_numpy(gguf.dequantize(packed, kind)) - weight).norm()
    assert (dense(ours, torch.float32) - weight).norm() < their_error
    assert not dense(ours, torch.float32)[0].any()


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_kernels_match_the_plain_path_and_are_batch_invariant(shape, bits, monkeypatch):
    weights = random_weights(SHAPES[shape], bits=bits)
    model = cpu.CpuModel(weights)
    assert find_mismatch(model, PlainModel(weights, torch.float32, torch.device("cpu"))) is None
    rng = random.Random(shape)
    prompt = rng.choices(range(250), k=33)
    alone = samples_of(model, prompt)
    for is_wide in (False, True):
        monkeypatch.setattr(cpu_operations, "HAS_AVX512", is_wide)
        assert samples_of(model, prompt, rng) == alone


def test_int8_follows_transformers_and_the_weights_shrink_as_the_bits_do(tiny, cache):
    engines = [load(tiny[0], quantization) for quantization in ("none", "int8", "int4")]
    _, outputs = submit(engines[1], range(40), 4)
    run_until_idle(engines[1])
    assert tokens_of(outputs) == reference_tokens(tiny[1], range(40), 4)

    def bits_per_weight(matrix):
        return 8 * matrix.data.nbytes / (matrix.in_width * matrix.out_width)

    packed = [engine.model.packed for engine in engines]
    assert [bits_per_weight(each.layers[0].gate_up[0]) for each in packed] == [16, 8.5, 4.5]
    assert [bits_per_weight(each.head) for each in packed] == [16, 8.5, 8.5]
    engines[2].wipe()
    assert not packed[2].layers[1].down[0].data.any()


def test_a_second_start_reads_the_cache_and_makes_only_what_is_damaged(tiny, cache, monkeypatch):
    first = load(tiny[0], "int4")
    made = []
    monkeypatch.setattr(quantized_cache, "quantize", lambda *args: made.append(args) or quantize(*args))
    assert same_weights(first, load(tiny[0], "int4")) and not made
    damaged = next(cache.rglob("*down_proj*"))
    damaged.write_bytes(damaged.read_bytes()[:-9])
    assert same_weights(first, load(tiny[0], "int4")) and len(made) == 1


def test_a_checkpoint_that_changed_is_quantized_again(tmp_path, cache):
    write_tiny_model(tmp_path / "model")
    first = load(tmp_path / "model", "int8")
    with (tmp_path / "model/model.safetensors").open("r+b") as file:
        file.seek(100_000 // 8 * 8)
        file.write(bytes(4096))
    os.utime(tmp_path / "model/model.safetensors", (1, 1))
    assert not same_weights(first, load(tmp_path / "model", "int8"))


def test_a_cache_that_cannot_be_written_only_warns(tiny, cache, caplog):
    cache.write_text("a file is in the way")
    assert load(tiny[0], "int8").model.packed.head.bits == 8
    assert caplog.text.count("are not kept") == 1


def test_split_workers_must_have_the_same_quantization(tiny_engine, cache):
    assert len({tiny_engine(role="prefill", quantization=name).fingerprint for name in ("none", "int8", "int4")}) == 3


def test_rows_that_are_not_whole_groups_are_refused(tmp_path, cache):
    write_tiny_model(tmp_path / "model", intermediate_size=48)
    with pytest.raises(StartupError, match=r"multiples of 32.*down_proj.* 48"):
        load(tmp_path / "model", "int4")


@pytest.mark.parametrize(
    ("described", "named"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "fp8"),
        ({"quant_method": "gptq", "bits": 4}, "gptq"),
        ({"quant_method": "awq", "bits": 4}, "awq"),
        ({"quant_method": "compressed-tensors", "format": "float-quantized"}, "compressed-tensors, float-quantized"),
        ("quantize_config.json", "gptq"),
        ("quant_config.json", "awq"),
    ],
)
def test_a_checkpoint_that_is_already_quantized_is_refused_by_name(tmp_path, described, named):
    config = SMALL["groups of three"]
    if isinstance(described, str):
        (tmp_path / described).write_text("{}")
    else:
        config = config | {"quantization_config": described}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match=rf"already quantized \({named}\).*--quantization"):
        load_config(tmp_path)
