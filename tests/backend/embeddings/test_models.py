"""A model's files decide its vectors, which are those of sentence-transformers."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from cachewall_backend.embeddings import jobs
from cachewall_backend.embeddings.loading import load_embedding_model
from cachewall_backend.errors import StartupError
from cachewall_wire.body import RawBody

TEXTS = ["Hello", " Ünïcode ΟΔΟΣ 北京 [SEP] [PAD] and\tmore ", "The quick brown fox jumps over the lazy dog. " * 16]
PROMPTS = {"prompts": {"query": "Find this: ", "passage": "Text: "}, "default_prompt_name": "query"}
MODES = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
EVERY_MODE = {f"pooling_mode_{mode}": True for mode in MODES}


def vectors_of(source, **fields):
    model = load_embedding_model(str(source))
    body = json.dumps({"model": "served", "input": TEXTS} | fields).encode()
    request = jobs.prepare(jobs.HelperState(model.config, "served"), RawBody(body, False, len(body)))
    return torch.stack([model.embed(*item, request.dimensions) for item in request.inputs])


def library_model(source, **options):
    from sentence_transformers import SentenceTransformer  # Late, since it takes seconds.

    return SentenceTransformer(str(source), device="cpu", **options)


def assert_equals_the_library(source, **fields):
    expected = library_model(source).encode(TEXTS, convert_to_tensor=True, **fields)
    torch.testing.assert_close(vectors_of(source, **fields), expected, rtol=0, atol=1e-4)


def test_minilm(minilm):
    assert_equals_the_library(minilm)


@pytest.mark.parametrize("model_type", ["bert", "roberta", "xlm-roberta", "mpnet", "distilbert"])
def test_each_family(write_encoder, model_type):
    assert_equals_the_library(write_encoder(model_type))


@pytest.mark.parametrize("activation", ["gelu_new", "relu", "silu"])
def test_other_activations(write_encoder, activation):
    assert_equals_the_library(write_encoder(hidden_act=activation))


@pytest.mark.parametrize("include_prompt", [True, False])
@pytest.mark.parametrize("fields", [{}, {"prompt_name": "passage"}])
def test_every_pooling_mode_with_a_prompt(write_encoder, include_prompt, fields):
    pooling = EVERY_MODE | {"include_prompt": include_prompt}
    folder = write_encoder(pooling=pooling, files={"config_sentence_transformers.json": PROMPTS})
    assert_equals_the_library(folder, **fields)


@pytest.mark.parametrize(
    "dense",
    [{"bias": True}, {"bias": False, "activation_function": "torch.nn.modules.linear.Identity", "use_residual": True}],
)
def test_dense_and_normalize(write_encoder, dense):
    assert_equals_the_library(write_encoder(dense=dense))


def test_a_folder_that_the_present_library_saved(write_encoder, tmp_path):
    folder = write_encoder(pooling={"pooling_mode": "cls"}, dense={"bias": True})
    library_model(folder, truncate_dim=5).save(str(tmp_path / "new"), create_model_card=False)
    assert_equals_the_library(tmp_path / "new")


def test_lower_case_for_a_tokenizer_that_keeps_case(write_encoder):
    cased = {"tokenizer_class": "BertTokenizer", "do_lower_case": False}
    folder = write_encoder(files={"sentence_bert_config.json": {"do_lower_case": True}, "tokenizer_config.json": cased})
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["normalizer"]["lowercase"] = False
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert_equals_the_library(folder)


def test_a_checkpoint_with_a_prefix_and_early_names(write_encoder):
    folder = write_encoder()
    expected = vectors_of(folder)
    renamed = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor.clone()
        for name, tensor in load_file(folder / "model.safetensors").items()
    }
    save_file(renamed, folder / "model.safetensors")
    assert torch.equal(vectors_of(folder), expected)


@pytest.mark.parametrize(("model_type", "longest"), [("bert", 200), ("roberta", 198)])
def test_without_a_stated_length_every_position_is_used(write_encoder, model_type, longest):
    model = load_embedding_model(str(write_encoder(model_type)))
    assert model.config.max_tokens == longest
    assert model.embed([5] * longest).isfinite().all()


def test_wiping_zeroes_every_weight(write_encoder):
    model = load_embedding_model(str(write_encoder("mpnet", dense={"bias": True})))
    model.wipe()
    assert not any(tensor.any() for tensor in model.weights)
    assert not model.embed([5, 6]).any()


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("config.json", {"model_type": "modernbert"}, "modernbert"),
        ("config.json", {"position_embedding_type": "alibi"}, "alibi"),
        ("config.json", {"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ("config.json", {"is_decoder": True}, "is_decoder"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "median"),
        ("2_Dense/config.json", {"activation_function": "own.Tanh"}, "own.Tanh"),
        ("2_Dense/config.json", {"in_features": 7}, "takes 7"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "fill-mask"),
        ("config_sentence_transformers.json", {"default_prompt_name": "missing"}, "missing"),
        ("modules.json", [{"path": "", "type": "sentence_transformers.models.StaticEmbedding"}], "StaticEmbedding"),
    ],
)
def test_anything_else_is_refused_by_name_without_its_weights(write_encoder, name, change, named):
    folder = write_encoder(dense={"bias": True})
    (folder / "model.safetensors").unlink()
    if isinstance(change, dict) and (folder / name).exists():
        change = json.loads((folder / name).read_text()) | change
    (folder / name).write_text(json.dumps(change))
    with pytest.raises(StartupError, match=named):
        load_embedding_model(str(folder))
