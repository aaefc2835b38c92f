"""`cachewall init`: writing a first configuration, with two tenants and all secrets."""

import os
import secrets
from importlib.resources import files
from pathlib import Path
from string import Template

from cachewall.config.document import read_text
from cachewall.config.problems import UsageError
from cachewall.tenants.keys import hash_key, new_key

CONFIG_NAME = "cachewall.yaml"
ADMIN_TOKEN_NAME = "admin.token"
PUBLIC_MODE = 0o644
PRIVATE_MODE = 0o600

_TENANT_PROFILES = {"acme": "standard", "globex": "strict"}


def key_file(folder: Path, tenant: str) -> Path:
    """Return where `init` keeps a tenant's API key."""
    return folder / "secrets" / f"{tenant}.key"


def initialize(folder: Path) -> list[Path]:
    """Write the files that are missing, and return their paths. A folder with a configuration is left alone."""
    if (folder / CONFIG_NAME).exists():
        return []
    try:
        return _write_missing_files(folder)
    except OSError as error:
        raise UsageError(f"cannot write {error.filename}: {error.strerror}") from None
    except ValueError as error:
        raise UsageError(f"a key in {folder / 'secrets'} {error}") from None


def create_file(path: Path, text: str, mode: int) -> None:
    """Write a file that does not exist yet. It has its mode from the start. Raises `OSError`."""
    with open(path, "x", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(text)


def _write_missing_files(folder: Path) -> list[Path]:
    written = []

    def write(path: Path, text: str, mode: int) -> None:
        if not os.path.lexists(path):
            create_file(path, text, mode)
            written.append(path)

    policies_folder = folder / "policies"
    secrets_folder = folder / "secrets"
    policies_folder.mkdir(parents=True, exist_ok=True)
    secrets_folder.mkdir(mode=0o700, exist_ok=True)
    write(secrets_folder / ".gitignore", "*\n", PRIVATE_MODE)
    for name in ("gateway.secret", "backend.secret", ADMIN_TOKEN_NAME):
        write(secrets_folder / name, secrets.token_hex(32) + "\n", PRIVATE_MODE)

    for tenant, profile in _TENANT_PROFILES.items():
        if any(policies_folder.glob(f"{tenant}.y*ml")):
            continue
        write(key_file(folder, tenant), new_key() + "\n", PRIVATE_MODE)
        key = read_text(key_file(folder, tenant)).strip()  # An earlier run may have left one.
        policy = Template(_template("policy.yaml")).substitute(tenant=tenant, profile=profile, hash=hash_key(key))
        write(policies_folder / f"{tenant}.yaml", policy, PUBLIC_MODE)

    write(folder / CONFIG_NAME, _template(CONFIG_NAME), PUBLIC_MODE)  # Last, since it marks the folder as done.
    return written


def _template(name: str) -> str:
    return (files("cachewall.cli") / "templates" / name).read_text("utf-8")
