"""Loads cachewall.yaml and the policies that it points to, as one consistent whole."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from cachewall.config.accounts import correct_unsafe_policies
from cachewall.config.document import Document, read_document
from cachewall.config.policy import Policy
from cachewall.config.problems import ConfigError
from cachewall.config.profiles import read_policy, resolve_profiles
from cachewall.config.reader import read_as
from cachewall.config.settings import LedgerSettings, Settings
from cachewall.config.validation import PolicyFile, policy_problems, settings_problems
from cachewall.config.warnings import config_warnings

POLICY_SUFFIXES = (".yaml", ".yml")


@dataclass(frozen=True)
class Config:
    """The settings and all policies, checked against each other."""

    path: Path
    settings: Settings
    policies: Mapping[str, Policy]  # by tenant, each with its profile applied
    warnings: tuple[str, ...]
    secret_files: frozenset[Path]  # those that were read, so that a change to one can cause a reload


def load_config(path: Path) -> Config:
    """Load and check a whole configuration.

    Raises `ConfigError` with every problem that can be told apart from the others.
    """
    document = read_document(path)
    settings = _read_settings(document)
    problems = list(settings_problems(document, settings))
    profiles = resolve_profiles(document, settings)

    entries = _list_policy_folder(document, settings.policies)
    policy_files = []
    for entry in entries:
        if entry.suffix.lower() not in POLICY_SUFFIXES or entry == path:
            continue
        try:
            policy_document = read_document(entry)
            policy_files.append(PolicyFile(policy_document, read_policy(policy_document, profiles)))
        except ConfigError as error:
            problems += error.problems
    problems += policy_problems(policy_files, settings)
    if problems:
        raise ConfigError(*problems)

    policies_as_written = {file.policy.tenant: file.policy for file in policy_files}
    policies, warnings = correct_unsafe_policies(settings, policies_as_written)
    warnings += _unread_entry_warnings(entries)
    warnings += config_warnings(settings, policies)

    secret_files = set(document.secret_files)
    for file in policy_files:
        secret_files |= file.document.secret_files
    return Config(path, settings, policies, tuple(warnings), frozenset(secret_files))


def load_settings(path: Path) -> Settings:
    """Load cachewall.yaml alone, so that a broken policy does not keep an operator from the state."""
    return _read_settings(read_document(path))


def _read_settings(document: Document) -> Settings:
    folder = document.path.parent
    default_paths = {
        "policies": folder / "policies",
        "state": folder / "state",
        "ledger": LedgerSettings(spool=folder / "state/spool"),
    }
    return read_as(Settings, document, defaults=default_paths)


def _list_policy_folder(document: Document, folder: Path) -> list[Path]:
    """List the folder of policies, without the hidden names that a ConfigMap or an editor keeps there."""
    try:
        return sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "#")))
    except OSError as error:
        message = f"cannot list the folder {folder}: {error.strerror}"
        raise ConfigError(document.problem(("policies",), message)) from None


def _unread_entry_warnings(entries: list[Path]) -> Iterator[str]:
    """Warn of whatever in the folder could be mistaken for a policy."""
    for entry in entries:
        if entry.suffix.lower() not in (*POLICY_SUFFIXES, ".md"):
            yield f"{entry} is not read: a policy is a .yaml or .yml file directly in the folder"
