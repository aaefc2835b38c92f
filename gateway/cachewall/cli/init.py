"""`cachewall init`."""

import os
import secrets
from importlib.resources import files
from pathlib import Path
from string import Template

from cachewall.auth.keys import hash_key, new_key
from cachewall.cli.output import UsageError
from cachewall.config.document import read_text

CONFIG_NAME = "cachewall.yaml"
ADMIN_TOKEN_NAME = "admin.token"
_TENANTS = {"acme": "standard", "globex": "strict"}


def key_file(folder: Path, tenant: str) -> Path:
    return folder / "secrets" / f"{tenant}.key"


def initialize(folder: Path) -> list[Path]:
    """Write what is missing, and return its paths. The configuration comes last and marks the folder done."""
    if (folder / CONFIG_NAME).exists():
        return []
    written = []

    def write(path: Path, text: str, mode: int = 0o644) -> None:
        if not os.path.lexists(path):
            with open(path, "x", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                file.write(text)
            written.append(path)

    try:
        (folder / "policies").mkdir(parents=True, exist_ok=True)
        (folder / "secrets").mkdir(mode=0o700, exist_ok=True)
        write(folder / "secrets" / ".gitignore", "*\n", 0o600)
        for name in ("gateway.secret", "backend.secret", ADMIN_TOKEN_NAME):
            write(folder / "secrets" / name, secrets.token_hex(32) + "\n", 0o600)
        for tenant, profile in _TENANTS.items():
            if not any((folder / "policies").glob(f"{tenant}.y*ml")):
                write(key_file(folder, tenant), new_key() + "\n", 0o600)
                key_hash = hash_key(read_text(key_file(folder, tenant)).strip())
                policy = Template(_template("policy.yaml")).substitute(tenant=tenant, profile=profile, hash=key_hash)
                write(folder / "policies" / f"{tenant}.yaml", policy)
        write(folder / CONFIG_NAME, _template(CONFIG_NAME))
    except OSError as error:
        raise UsageError(f"cannot write {error.filename}: {error.strerror}") from None
    except ValueError as error:
        raise UsageError(f"a key in {folder / 'secrets'} {error}") from None
    return written


def _template(name: str) -> str:
    return (files("cachewall.cli") / "templates" / name).read_text("utf-8")
