"""Loading cachewall.yaml and the policies that it points to, as one consistent whole."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from cachewall.config import rules
from cachewall.config.accounts import with_walls_closed
from cachewall.config.document import Document, read_document
from cachewall.config.policy import BUILT_IN_PROFILES, Policy, Profile
from cachewall.config.problems import ConfigError, Problem, quoted, suggest
from cachewall.config.reader import Keys, read
from cachewall.config.settings import LedgerSettings, Settings

_SUFFIXES = (".yaml", ".yml")


@dataclass(frozen=True)
class Config:
    path: Path
    settings: Settings
    policies: Mapping[str, Policy]  # by tenant, each with its profile applied
    warnings: tuple[str, ...]
    secret_files: frozenset[Path]


def load_config(path: Path) -> Config:
    """Raises `ConfigError` with every problem that can be told apart from the others."""
    document = read_document(path)
    settings = _read_settings(document)
    problems = list(rules.settings_problems(document, settings))
    profiles = _resolve_profiles(document, settings)
    files, strays = _policy_files(document, settings.policies)
    loaded: list[tuple[Document, Policy]] = []
    for file in files:
        try:
            loaded.append(_read_policy(file, profiles))
        except ConfigError as error:
            problems += error.problems
    problems += rules.policy_problems(loaded, settings)
    if problems:
        raise ConfigError(*problems)
    policies, warnings = with_walls_closed(settings, {policy.tenant: policy for _, policy in loaded})
    warnings += [f"{stray} is not read: a policy is a .yaml or .yml file directly in the folder" for stray in strays]
    secret_files = frozenset(document.secret_files).union(*(each.secret_files for each, _ in loaded))
    return Config(path, settings, policies, (*warnings, *rules.warnings(settings, policies)), secret_files)


def load_settings(path: Path) -> Settings:
    """cachewall.yaml alone, so that a broken policy does not keep an operator from the state."""
    return _read_settings(read_document(path))


def _read_settings(document: Document) -> Settings:
    folder = document.path.parent
    beside = {
        "policies": folder / "policies",
        "state": folder / "state",
        "ledger": LedgerSettings(folder / "state/spool"),
    }
    return read(document, Settings, beside)


def _read_policy(file: Path, profiles: Mapping[str, Profile]) -> tuple[Document, Policy]:
    document = read_document(file)
    named = document.root.value.get("profile") if isinstance(document.root.value, dict) else None
    name = named.value.strip() if named and isinstance(named.value, str) and not named.is_null else "standard"
    name = _profile_name(document, (), name, profiles)
    return document, replace(read(document, Policy, vars(profiles[name])), profile=name)


def _resolve_profiles(document: Document, settings: Settings) -> dict[str, Profile]:
    resolved = dict(BUILT_IN_PROFILES)

    def resolve(name: str, waiting: tuple[str, ...]) -> Profile:
        keys = ("profiles", name)
        if name in waiting:
            raise ConfigError(document.problem((*keys, "profile"), "profiles start from each other in a circle"))
        if name not in resolved:
            parent = _profile_name(document, keys, settings.profiles[name].profile, {**resolved, **settings.profiles})
            resolved[name] = read(document, Profile, vars(resolve(parent, (*waiting, name))), at=keys)
        return resolved[name]

    for name in settings.profiles:
        if name.lower() in BUILT_IN_PROFILES:
            raise ConfigError(document.problem(("profiles", name), "a built-in profile cannot be redefined"))
        resolve(name, ())
    return resolved


def _profile_name(document: Document, keys: Keys, name: str, profiles: Mapping[str, Profile]) -> str:
    if name.lower() in BUILT_IN_PROFILES:
        return name.lower()
    if name not in profiles:
        message = f"there is no profile {quoted(name)}; {suggest(name, profiles)}"
        raise ConfigError(document.problem((*keys, "profile"), message))
    return name


def _policy_files(document: Document, folder: Path) -> tuple[list[Path], list[Path]]:
    """The policies, and what may be mistaken for one. Hidden names are a ConfigMap's or an editor's own."""
    try:
        entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "#")))
    except OSError as error:
        problem: Problem = document.problem(("policies",), f"cannot list the folder {folder}: {error.strerror}")
        raise ConfigError(problem) from None
    files = [entry for entry in entries if entry.suffix.lower() in _SUFFIXES and entry != document.path]
    strays = [entry for entry in entries if entry.suffix.lower() not in (*_SUFFIXES, ".md")]
    return files, strays
