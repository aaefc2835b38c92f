"""`cachewall import litellm`: writing a configuration from LiteLLM's, and saying what did not carry over."""

import os
import secrets
import shlex
from decimal import Decimal
from pathlib import Path

import yaml

from cachewall.cli.init import ADMIN_TOKEN_NAME, CONFIG_NAME, PRIVATE_MODE, PUBLIC_MODE, create_file, key_file
from cachewall.cli.output import print_line
from cachewall.config.problems import UsageError
from cachewall.importers.entries import Remark
from cachewall.importers.litellm import PROFILE, Imported, import_litellm
from cachewall.tenants.keys import hash_key, new_key

_TENANT = "default"


class _Dumper(yaml.SafeDumper):
    """Writes numbers in plain digits, and a value that occurs twice in full."""

    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_number(self, number: Decimal | float) -> yaml.ScalarNode:
        text = f"{Decimal(str(number)).normalize():f}"
        return self.represent_scalar("tag:yaml.org,2002:float" if "." in text else "tag:yaml.org,2002:int", text)


_Dumper.add_representer(Decimal, _Dumper.represent_number)
_Dumper.add_representer(float, _Dumper.represent_number)


def run_import(source: Path, folder: Path) -> None:
    """Import a configuration into a folder. Nothing there is overwritten."""
    imported = import_litellm(source)
    _print_remarks("Not carried over:", [remark for remark in imported.remarks if not remark.is_carried])
    if not imported.settings["models"]:
        raise UsageError(f"{source} has no model in `model_list` that can be carried over, so nothing was written")
    _print_remarks("Carried over with a difference:", [remark for remark in imported.remarks if remark.is_carried])

    _write(folder, _files(folder, imported))
    print_line(f"Wrote {folder / CONFIG_NAME}. Models: {len(imported.settings['models'])}.")
    print_line(f"It has one tenant, {_TENANT}, whose key is in {key_file(folder, _TENANT)}.")
    if unset := [name for name in imported.variables if name not in os.environ]:
        print_line(f"Set these variables, which it reads: {', '.join(unset)}")
    print_line(f"Then run: cachewall check -c {shlex.quote(str(folder / CONFIG_NAME))}")


def _print_remarks(heading: str, remarks: list[Remark]) -> None:
    if remarks:
        print(heading)
        for remark in remarks:
            print_line(f"  {remark}")


def _files(folder: Path, imported: Imported) -> dict[Path, str]:
    """Return the text of each file. cachewall.yaml is last, since it marks the folder as done."""
    key = new_key()
    policy = {"version": 1, "tenant": _TENANT, "profile": PROFILE, "api_keys": [hash_key(key)]}
    settings = {
        "version": 1,
        "secret": {"file": "secrets/gateway.secret"},
        "admin": {"token": {"file": f"secrets/{ADMIN_TOKEN_NAME}"}},
        **imported.settings,
    }
    return {
        folder / "secrets/gateway.secret": secrets.token_hex(32) + "\n",
        folder / "secrets" / ADMIN_TOKEN_NAME: secrets.token_hex(32) + "\n",
        **{folder / path: secret.value + "\n" for path, secret in imported.secrets.items()},
        key_file(folder, _TENANT): key + "\n",
        folder / f"policies/{_TENANT}.yaml": _as_yaml(policy),
        folder / CONFIG_NAME: _as_yaml(settings),
    }


def _as_yaml(value: object) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _write(folder: Path, files: dict[Path, str]) -> None:
    for path in reversed(files):
        if os.path.lexists(path):
            raise UsageError(f"{path} exists already, so nothing was written; choose another folder with --dir")
    secrets_folder = folder / "secrets"
    try:
        (folder / "policies").mkdir(parents=True, exist_ok=True)
        secrets_folder.mkdir(mode=0o700, exist_ok=True)
        if not (secrets_folder / ".gitignore").exists():
            create_file(secrets_folder / ".gitignore", "*\n", PRIVATE_MODE)
        for path, text in files.items():
            is_private = path.parent == secrets_folder or path.name == CONFIG_NAME  # A URL may have a token in it.
            create_file(path, text, PRIVATE_MODE if is_private else PUBLIC_MODE)
    except OSError as error:
        raise UsageError(f"cannot write {error.filename}: {error.strerror}") from None
