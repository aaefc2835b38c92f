"""Small random models, written as real checkpoints, for what needs many steps or shapes."""

import copy
import json
import shutil

import torch
from safetensors.torch import save_file

from cachewall_backend.model.config import parse_config
from cachewall_backend.model.files import locate
from cachewall_backend.model.tokenizer import Tokenizer
from cachewall_backend.model.weights import Weights
from cachewall_backend.runners.plain import PlainModel
from tests.support.model import MODEL
from tests.support.random_model import random_tensor, shape_of

TOOL_TEMPLATE = """{% if tools %}<|im_start|>system
Call one of these in <tool_call> tags: {{ tools | tojson }}<|im_end|>
{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}{% for c in m.tool_calls or [] -%}
<tool_call>{{ c.function.arguments.city }}</tool_call>{% endfor %}<|im_end|>
{% endfor %}<|im_start|>assistant
"""


def write_tiny_model(folder, family="Llama", shard_size="1GB", **settings):
    import transformers  # Late, since it takes seconds.

    shape = {
        "vocab_size": 512,
        "hidden_size": 128,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "initializer_range": 0.2,
    }
    torch.manual_seed(0)
    model_class = getattr(transformers, f"{family}ForCausalLM")
    config = model_class.config_class(**shape | copy.deepcopy(settings), attn_implementation="eager")
    reference = model_class(config).eval()
    for parameter in reference.parameters():
        if parameter.ndim == 1:  # norms and biases start as constants, which would hide a mix-up
            parameter.data += torch.randn_like(parameter) * 0.2
        parameter.data = parameter.data.half().float()
    reference.save_pretrained(folder, max_shard_size=shard_size)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(locate(MODEL) / name, folder)
    return reference


def write_tiny_chat_model(folder):
    """A very small random model with the real one's whole vocabulary, which grammars need."""
    shape = shape_of(64, 96, 1, 2, 2, 32, 49152, tie_word_embeddings=True, eos_token_id=2)
    tensors = {}

    def record(name, size):
        tensors[name] = random_tensor(name, size)
        return tensors[name]

    PlainModel(Weights(parse_config(shape, {}), record), torch.float32, torch.device("cpu"))
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(shape))
    (folder / "chat_template.jinja").write_text(TOOL_TEMPLATE)
    shutil.copy(locate(MODEL) / "tokenizer.json", folder)


def reference_tokens(reference, prompt, count):
    tokens = list(prompt)
    with torch.inference_mode():
        for _ in range(count):
            tokens.append(int(reference(torch.tensor([tokens])).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def reference_choices(reference, prompt, tokens):
    """The greedy choice in place of each of the tokens, in one pass. They are equal only if the tokens are greedy."""
    with torch.inference_mode():
        logits = reference(torch.tensor([[*prompt, *tokens]])).logits[0]
    return logits[len(prompt) - 1 : -1].argmax(1).tolist()


def tokens_of(outputs):
    return [output.sample.token for output in outputs]


def text_of_reference(tiny, prompt, count):
    tokenizer = Tokenizer(tiny[0], 512)
    spelled = (token for token in reference_tokens(tiny[1], prompt, count) if token not in tokenizer.special_tokens)
    return b"".join(tokenizer.token_bytes[token] for token in spelled).decode(errors="replace")


def complete(backend, prompt, count, salt="a", **more):
    body = {"model": "served", "prompt": prompt if isinstance(prompt, str) else list(prompt), "max_tokens": count}
    return backend.http.post(
        "/v1/completions", json=body | {"temperature": 0, "ignore_eos": True, "cache_salt": salt, **more}
    )
