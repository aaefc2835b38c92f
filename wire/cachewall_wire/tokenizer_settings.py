"""Reading the files beside a `tokenizer.json`, and changing it by them as `transformers` does."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

_STANDARD_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")

# The special tokens that a tokenizer class has when its files name no others.
_DEFAULT_TOKENS = {
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "Qwen2Tokenizer": dict.fromkeys(["eos_token", "unk_token", "pad_token"], "<|endoftext|>"),
    "GPT2Tokenizer": dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>"),
    "GemmaTokenizer": {f"{role}_token": f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")},
}

# By model type: the class that is used whatever the files say, and the one that is used if they name none.
_PLAIN_CLASS = "TokenizersBackend"
_FORCED_CLASSES = {"qwen2": "Qwen2Tokenizer", "mistral": _PLAIN_CLASS, "mixtral": _PLAIN_CLASS, "phi3": _PLAIN_CLASS}
_USUAL_CLASSES = {
    **dict.fromkeys(["qwen3", "qwen3_moe"], "Qwen2Tokenizer"),
    **dict.fromkeys(["gemma", "gemma2", "gemma3", "gemma3_text"], "GemmaTokenizer"),
}


class TokenizerSettings(NamedTuple):
    """What the files beside a `tokenizer.json` say of it."""

    config: Mapping[str, Any]  # tokenizer_config.json
    class_name: str  # the class that `transformers` would load
    special_tokens: Mapping[str, str]  # by name, such as "eos_token"


def read_json_object(file: Path) -> dict[str, Any]:
    """Return the object in a file, which is empty if the file is missing. Raises `ValueError` for a bad file."""
    if not file.exists():
        return {}
    try:
        value = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read {file}: {error}") from error
    if not isinstance(value, dict):
        raise ValueError(f"{file} must hold a JSON object")
    return value


def read_settings(folder: Path, parts: Mapping[str, msgspec.Raw], *, is_byte_level: bool) -> TokenizerSettings:
    """Read the settings of the `tokenizer.json` whose members are `parts`. Raises `ValueError` for a bad file."""
    config = read_json_object(folder / "tokenizer_config.json")
    class_name = _class_name(config, read_json_object(folder / "config.json"), is_byte_level=is_byte_level)
    token_map = {}
    if "added_tokens_decoder" not in config:  # A config with this key is newer than the map, and replaces it.
        token_map = read_json_object(folder / "special_tokens_map.json")
    defaults = _DEFAULT_TOKENS.get(class_name, {})
    padding = msgspec.json.decode(parts.get("padding", b"null"))
    if isinstance(padding, dict):
        defaults = {"pad_token": padding.get("pad_token", ""), **defaults}
    return TokenizerSettings(config, class_name, _special_tokens(defaults, config, token_map))


def _class_name(config: Mapping[str, Any], model_config: Mapping[str, Any], *, is_byte_level: bool) -> str:
    """Return the name of the tokenizer class that `transformers` would load."""
    model_type = str(model_config.get("model_type"))
    if model_type in _FORCED_CLASSES:
        return _FORCED_CLASSES[model_type]
    named = config.get("tokenizer_class") or model_config.get("tokenizer_class")
    if not named:
        return _USUAL_CLASSES.get(model_type, _PLAIN_CLASS)
    class_name = str(named).removesuffix("Fast")
    if class_name == "LlamaTokenizer" and is_byte_level:  # Named by mistake: this class is for SentencePiece.
        return _PLAIN_CLASS
    return class_name


def _special_tokens(
    defaults: Mapping[str, str], config: Mapping[str, Any], token_map: Mapping[str, Any]
) -> dict[str, str]:
    """Return the special tokens by name. Each place that names one overrides those before it."""
    entries: dict[str, Any] = dict(defaults)
    for place in (config, token_map):
        entries.update({name: entry for name, entry in place.items() if name.endswith("_token")})
    for name, entry in config.items():
        if name.endswith("_token") and name not in _STANDARD_TOKENS and isinstance(entry, str):
            entries[name] = entry
    for place in (config, token_map):
        extra = _extra_tokens(place)
        if isinstance(extra, dict):
            entries.update(extra)
    texts = {name: _text_of(entry) for name, entry in entries.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _extra_tokens(place: Mapping[str, Any]) -> Any:
    """Return a file's further special tokens, which are a list, or an object if they have names."""
    return place.get("extra_special_tokens") or place.get("additional_special_tokens")


def _text_of(entry: Any) -> Any:
    """Return the text of a token that is written as a string, or as an object with its flags."""
    if isinstance(entry, dict):
        return entry.get("content")
    return entry


def apply_settings(parts: Mapping[str, msgspec.Raw], settings: TokenizerSettings) -> str:
    """Return a `tokenizer.json` with the changes that its settings ask for.

    `add_bos_token` and `add_eos_token` change nothing: `transformers` lets the file's own post-processor decide.
    """
    changed: dict[str, object] = {**parts, "added_tokens": _added_tokens(parts, settings)}
    if settings.class_name == "LlamaTokenizer":
        changed["normalizer"] = None
        changed["pre_tokenizer"] = _llama_pre_tokenizer(settings.config)
    return msgspec.json.encode(changed).decode()


def _added_tokens(parts: Mapping[str, msgspec.Raw], settings: TokenizerSettings) -> list[dict[str, Any]]:
    """Return the tokens that are never split: the file's own, those of its settings, and the special ones."""
    added = {token["content"]: token for token in msgspec.json.decode(parts.get("added_tokens", b"[]"))}
    for number, token in (settings.config.get("added_tokens_decoder") or {}).items():
        added[token["content"]] = _added_token(int(number), **token)

    special = list(settings.special_tokens.values())
    extra = _extra_tokens(settings.config)
    if isinstance(extra, list):
        special += map(_text_of, extra)
    missing = [text for text in special if text not in added]
    if missing:
        vocabulary = msgspec.json.decode(parts["model"])["vocab"]
        if isinstance(vocabulary, list):  # of pieces and their scores
            vocabulary = {piece: number for number, (piece, _) in enumerate(vocabulary)}
        for text in missing:
            if text in vocabulary:  # A new id would mean nothing to the model.
                added[text] = _added_token(vocabulary[text], content=text, special=True)
    return sorted(added.values(), key=lambda token: token["id"])


def _added_token(number: int, **members: Any) -> dict[str, Any]:
    """Return an entry of `added_tokens`, with the flags that are not given at their defaults."""
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "special"], False)
    flags["normalized"] = not members.get("special")
    for name, default in flags.items():
        flags[name] = members.get(name, default)
    return {"id": number, "content": members["content"], **flags}


def _llama_pre_tokenizer(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the step that marks spaces. Only a legacy tokenizer puts one after each special token."""
    if config.get("add_prefix_space") is False:
        scheme = "never"
    elif config.get("legacy"):
        scheme = "always"
    else:
        scheme = "first"
    return {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": scheme, "split": False}
