import json

import pytest
import torch

from cachewall_backend.engine.loading import load_engine
from cachewall_backend.errors import StartupError
from cachewall_backend.model.config import load_config
from cachewall_backend.runners import cpu
from cachewall_backend.runners.plain import PlainModel
from cachewall_backend.runners.selfcheck import find_mismatch
from cachewall_backend.settings import Settings
from tests.support.random_model import SMALL, random_weights, run_until_idle, submit
from tests.support.tiny import tokens_of, write_tiny_model

LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 500.0}
FAMILIES = {
    "Llama 3": (
        "Llama",
        {"rope_parameters": LLAMA_3 | {"original_max_position_embeddings": 64}, "tie_word_embeddings": True},
    ),
    "linear RoPE": ("Llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 10000.0}}),
    "Mistral": ("Mistral", {"sliding_window": 128}),
    "Qwen2.5": ("Qwen2", {}),
    "Qwen3": ("Qwen3", {"head_dim": 64}),
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("kernels", "wide"), [("numba", False), ("numba", True), ("pytorch", False)])
def test_a_sharded_checkpoint_of_each_family_matches_transformers(tmp_path, monkeypatch, family, kernels, wide):
    monkeypatch.setattr(cpu, "HAS_AVX512", wide)
    if kernels == "pytorch":
        monkeypatch.setattr(cpu, "LANES", 7)  # which no model's sizes suit
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)  # so that the kernels share out their work
    reference = write_tiny_model(tmp_path, FAMILIES[family][0], "200KB", **FAMILIES[family][1])
    engine = load_engine(Settings(str(tmp_path), kv_tokens=256, chunk_tokens=24, device="cpu"))
    assert engine.model.kernels == kernels and len(list(tmp_path.glob("*.safetensors"))) > 1
    assert engine.capacity.max_model_len == (128 if family == "Mistral" else 256)
    runs = [(prompt, submit(engine, prompt, 8, logprobs=0)[1]) for prompt in (range(90), range(100, 109))]
    run_until_idle(engine)
    for prompt, outputs in runs:
        logprobs = reference(torch.tensor([[*prompt, *tokens_of(outputs)]])).logits[0].log_softmax(1).detach()
        best = logprobs[len(prompt) - 1 : -1].max(1)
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
        ({"rope_scaling": {"rope_type": "yarn"}}, "yarn"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"model_type": "qwen2", "use_sliding_window": True}, "use_sliding_window"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, change, named):
    (tmp_path / "config.json").write_text(json.dumps(SMALL["groups of three"] | change))
    with pytest.raises(StartupError, match=named):
        load_config(tmp_path)


def test_token_bytes_spell_the_text(loaded):
    text = "naïve 日本語 😀\n\ttabs\x00 and \xad\xa0"
    tokens = loaded.tokenizer.encode(text, add_special=False)
    assert b"".join(loaded.tokenizer.token_bytes[token] for token in tokens).decode() == text
