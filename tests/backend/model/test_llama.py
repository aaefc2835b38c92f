import json

import pytest
import torch

from cachewall_backend.engine.engine import Capacity, Engine
from cachewall_backend.errors import StartupError
from cachewall_backend.kernels import linear
from cachewall_backend.model.config import load_config
from cachewall_backend.model.llama import Llama
from cachewall_backend.model.tokenizer import Tokenizer
from cachewall_backend.model.weights import Weights
from tests.support.tiny import run_until_idle, submit, tokens_of, write_tiny_model

NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [
        ("cpu", torch.float32, 1e-3),
        ("cpu", torch.float16, 0.05),
        ("cpu", torch.bfloat16, 0.4),
        pytest.param("cuda", torch.float16, 0.05, marks=NEEDS_GPU),
        pytest.param("cuda", torch.bfloat16, 0.4, marks=NEEDS_GPU),
    ],
)
def test_the_unpacked_path_matches_the_reference(tmp_path, monkeypatch, device, dtype, tolerance):
    """This is the path of a GPU, and of a CPU without fbgemm."""
    monkeypatch.setattr(linear, "_can_pack", lambda weight: False)
    reference = write_tiny_model(tmp_path)
    model = Llama(load_config(tmp_path), Weights(tmp_path), dtype, torch.device(device))
    engine = Engine(model, Tokenizer(tmp_path, 512), Capacity(256, 256, 4, 4, 24))
    runs = [(prompt, submit(engine, prompt, 8, logprobs=0)[1]) for prompt in (range(50), range(100, 109))]
    run_until_idle(engine)
    for prompt, outputs in runs:
        logprobs = reference(torch.tensor([[*prompt, *tokens_of(outputs)]])).logits[0].log_softmax(1).detach()
        expected = [float(logprobs[len(prompt) - 1 + i, token]) for i, token in enumerate(tokens_of(outputs))]
        assert [output.sample.logprob for output in outputs] == pytest.approx(expected, abs=tolerance)
        assert len(outputs) == 8


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "yarn"),
        ({"mlp_bias": True}, "mlp_bias"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, change, named):
    write_tiny_model(tmp_path)
    file = tmp_path / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(StartupError, match=named):
        load_config(tmp_path)


def test_token_bytes_spell_the_text(loaded):
    text = "naïve 日本語 😀\n\ttabs\x00 and \xad\xa0"
    tokens = loaded.tokenizer.encode(text, add_special=False)
    assert b"".join(loaded.tokenizer.token_bytes[token] for token in tokens).decode() == text
