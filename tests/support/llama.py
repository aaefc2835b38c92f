"""A real llama-server on the small model, converted to GGUF from its safetensors."""

import json
import os
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.model import MODEL
from tests.support.servers import eventually, free_port, process, program, status_of


def write_gguf(target, model=MODEL, layers=None):
    """With `layers`, only the first so many are written."""
    import gguf
    from huggingface_hub import snapshot_download
    from safetensors.torch import load_file

    folder = Path(snapshot_download(model, allow_patterns=["config.json", "tokenizer*.json", "*.safetensors"]))
    config, tokenizer, chat = (
        json.loads((folder / f"{name}.json").read_text()) for name in ("config", "tokenizer", "tokenizer_config")
    )
    layers = layers or config["num_hidden_layers"]
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(layers)
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    vocabulary, special = tokenizer["model"]["vocab"], {token["id"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types(
        [gguf.TokenType.CONTROL if i in special else gguf.TokenType.NORMAL for i in range(len(vocabulary))]
    )
    writer.add_token_merges(
        [merge if isinstance(merge, str) else " ".join(merge) for merge in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(chat["chat_template"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for name, weight in load_file(folder / "model.safetensors").items():
        if ".layers." in name and int(name.split(".")[2]) >= layers:
            continue
        if count := heads.get(name.split(".")[-2]):  # GGUF keeps each rotary pair side by side.
            weight = weight.view(count, 2, -1, weight.shape[1]).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, [".weight"]), weight.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def llama_server(folder, *options, layers=None):
    server = program("llama-server", "micromamba install -c conda-forge 'llama.cpp=*=cpu*', or brew install llama.cpp")
    write_gguf(folder / "model.gguf", layers=layers)
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [
        server,
        "-m",
        folder / "model.gguf",
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--alias",
        "served",
        *options,
    ]
    with process(command, folder / "server.log"):
        eventually(lambda: status_of(url + "/health") == 200, timeout=120)
        yield url + "/v1"
    (folder / "model.gguf").unlink()


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """It shares one cache among all callers, and ignores salts."""
    with llama_server(tmp_path_factory.mktemp("llama"), *_one_slot()) as url:
        yield url


@pytest.fixture(scope="session")
def shallow_llama(tmp_path_factory):
    """The same with four of the model's layers: quick enough for whole proofs, which read counts and not words."""
    with llama_server(tmp_path_factory.mktemp("llama"), *_one_slot(), layers=4) as url:
        yield url


def _one_slot():
    return "--ctx-size", 2048, "--parallel", 1, "--threads", os.environ.get("OMP_NUM_THREADS", 2)
