"""Finding a model's files, in a folder or on the Hugging Face Hub, and reading them."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cachewall_backend.errors import StartupError

SETTINGS_FILES = (
    "config.json",
    "generation_config.json",
    "*quant*_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json")

_SAMPLE_BYTES = 4096
_SAMPLE_EVERY_BYTES = 1024 * 1024


def locate(model: str, patterns: Sequence[str] = (*SETTINGS_FILES, *WEIGHT_FILES)) -> Path:
    """Return the model's folder. Those files of a Hub id are downloaded, unless they are cached."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(model, allow_patterns=list(patterns)))
    except Exception as error:  # The Hub client raises its own errors, the system's and its HTTP library's.
        reason = str(error).strip().partition("\n")[0]
        raise StartupError(f"{model} is not a folder, and the Hub did not supply it: {reason}") from error


def fingerprint(folder: Path, *settings: object) -> str:
    """Hash the settings and samples of the weights, which tells a model from its fine-tunes without reading it all."""
    digest = hashlib.sha256(repr(settings).encode())
    for path in sorted(folder.glob("model*.safetensors")):
        with path.open("rb") as file:
            for offset in range(0, path.stat().st_size, _SAMPLE_EVERY_BYTES):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]


def read_json(folder: Path, name: str, *, required: bool = True) -> dict[str, Any]:
    """Read a file that holds a JSON object. One that is missing and not required counts as empty."""
    path = folder / name
    if not required and not path.exists():
        return {}
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {error}") from error
    if not isinstance(value, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return value
