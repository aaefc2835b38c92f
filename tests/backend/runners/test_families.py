import json

import pytest
import torch

from cachewall_backend.engine.loading import load_engine
from cachewall_backend.errors import StartupError
from cachewall_backend.model.config import load_config, parse_config
from cachewall_backend.runners import cpu, cpu_operations
from cachewall_backend.runners.plain import PlainModel
from cachewall_backend.runners.selfcheck import find_mismatch
from cachewall_backend.settings import Settings
from tests.support.families import FAMILIES
from tests.support.random_model import SMALL, random_weights, run_until_idle, submit
from tests.support.tiny import tokens_of, write_tiny_model


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("kernels", "wide"), [("numba", False), ("numba", True), ("pytorch", False)])
def test_a_sharded_checkpoint_of_each_family_matches_transformers(tmp_path, monkeypatch, family, kernels, wide):
    monkeypatch.setattr(cpu_operations, "HAS_AVX512", wide)
    if kernels == "pytorch":
        monkeypatch.setattr(cpu, "LANES", 7)  # which no model's sizes suit
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)  # so that the kernels share out their work
    reference = write_tiny_model(tmp_path, FAMILIES[family][0], "200KB", **FAMILIES[family][1])
    engine = load_engine(Settings(str(tmp_path), kv_tokens=256, chunk_tokens=24, device="cpu"))
    assert engine.model.kernels == kernels and len(list(tmp_path.glob("*.safetensors"))) > 1
    # With LongRoPE the first is long, and the second becomes so.
    runs = [(prompt, submit(engine, prompt, 8, logprobs=0)[1]) for prompt in (range(90), range(100, 109))]
    run_until_idle(engine)
    for prompt, outputs in runs:
        tokens = torch.tensor([[*prompt, *tokens_of(outputs)]])
        with torch.inference_mode():
            logits = [reference(tokens[:, :end]).logits[0, -1] for end in range(len(prompt), tokens.shape[1])]
        best = torch.stack(logits).log_softmax(1).max(1)
        assert tokens_of(outputs) == best.indices.tolist() and len(outputs) == 8
        assert [output.sample.logprob for output in outputs] == pytest.approx(best.values.tolist(), abs=2e-3)


@pytest.mark.parametrize("shape", SMALL)
def test_the_cpu_kernels_match_the_plain_path_on_ragged_steps(shape):
    weights = random_weights(SMALL[shape])
    assert find_mismatch(cpu.CpuModel(weights), PlainModel(weights, torch.float32, torch.device("cpu"))) is None


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"rope_scaling": {"rope_type": "dynamic"}}, "dynamic"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"model_type": "qwen3_next", "linear_num_key_heads": 16}, "qwen3_next.*hybrid linear attention"),
        ({"model_type": "gemma3", "vision_config": {}}, "gemma3.*vision"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ({"hidden_act": "relu"}, "relu"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, change, named):
    (tmp_path / "config.json").write_text(json.dumps(SMALL["groups of three"] | change))
    with pytest.raises(StartupError, match=named):
        load_config(tmp_path)


@pytest.mark.parametrize(
    ("family", "written"),
    [
        (
            "Gemma 3",
            {
                "rope_local_base_freq": 100,
                "rope_scaling": {"rope_type": "linear", "factor": 8},
                "sliding_window_pattern": 2,
            },
        ),
        (
            "Qwen3 with YaRN",
            {
                "rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 128},
                "max_position_embeddings": 128,
            },
        ),
        (
            "Phi-4 with LongRoPE",
            {
                "partial_rotary_factor": 0.75,
                "rope_scaling": {**FAMILIES["Phi-4 with LongRoPE"][1]["rope_parameters"], "rope_type": "su"},
            },
        ),
    ],
)
def test_settings_as_model_cards_write_them_mean_the_same(tmp_path, family, written):
    write_tiny_model(tmp_path, FAMILIES[family][0], **FAMILIES[family][1])
    raw = json.loads((tmp_path / "config.json").read_text())
    older = {key: value for key, value in raw.items() if key not in ("rope_parameters", "layer_types")} | written
    assert repr(parse_config(older, {})) == repr(parse_config(raw, {}))


def test_token_bytes_spell_the_text(loaded):
    text = "naïve 日本語 😀\n\ttabs\x00 and \xad\xa0"
    tokens = loaded.tokenizer.encode(text, add_special=False)
    assert b"".join(loaded.tokenizer.token_bytes[token] for token in tokens).decode() == text
