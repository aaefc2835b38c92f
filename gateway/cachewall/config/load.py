"""Loads cachewall.yaml and the policies that it points to, as one consistent whole."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from cachewall.config.accounts import correct_unsafe_policies
from cachewall.config.document import Document, describe_failure, parse_document
from cachewall.config.files import FileCopies
from cachewall.config.policy import Policy, Profile
from cachewall.config.policy_files import PolicyFile, read_policy_file, update_policy_file
from cachewall.config.problems import ConfigError, Problem
from cachewall.config.profiles import resolve_profiles
from cachewall.config.reader import read_as
from cachewall.config.scanner import POLICY_SUFFIXES, Content, Contents, FileScanner, read_content
from cachewall.config.settings import LedgerSettings, Settings
from cachewall.config.validation import policy_problems, settings_problems
from cachewall.config.warnings import config_warnings


class Sources(NamedTuple):
    """What a configuration was made from. A reload starts from it, and so parses only the files that differ."""

    contents: Contents
    profiles: Mapping[str, Profile]
    policy_files: Mapping[str, PolicyFile]  # by name


@dataclass(frozen=True)
class Config:
    """The settings and all policies, checked against each other."""

    path: Path
    settings: Settings
    policies: Mapping[str, Policy]  # by tenant, each with its profile applied
    warnings: tuple[str, ...]
    sources: Sources = field(compare=False, repr=False)


def load_config(path: Path) -> Config:
    """Load and check a whole configuration.

    Raises `ConfigError` with every problem that can be told apart from the others.
    """
    return Loader(path, FileCopies({}, FileScanner({}))).load()


def load_settings(path: Path) -> Settings:
    """Load cachewall.yaml alone, so that a broken policy does not keep an operator from the state."""
    return _read_settings(parse_document(path, read_content(str(path))))


class Loader:
    """Loads a configuration from copies of its files. It parses a policy only if that differs from the last time.

    The rules that span several files are checked in full at each load. `on_progress` is called for each policy parsed.
    """

    def __init__(
        self,
        path: Path,
        files: FileCopies,
        earlier: Sources | None = None,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        self._path = path
        self._files = files
        self._on_progress = on_progress
        self._profiles: Mapping[str, Profile] = {}
        self._policy_files: dict[str, PolicyFile] = {}
        if earlier is not None:
            self._profiles = earlier.profiles
            self._policy_files = dict(earlier.policy_files)

    def load(self, max_problems: int | None = None) -> Config:
        """Load and check the whole configuration. Raises `ConfigError`, with at most `max_problems`."""
        self._files.start_load()
        document = parse_document(self._path, self._files.file(str(self._path)), self._files.file)
        settings = _read_settings(document)
        self._update_profiles(resolve_profiles(document, settings))
        entries = self._list_policy_folder(document, settings.policies)

        self._forget_other_folders(settings.policies)
        policy_files: dict[str, PolicyFile] = {}

        def find_problems() -> Iterator[Problem]:
            yield from settings_problems(document, settings)
            for name in self._policy_names(settings.policies, entries):
                try:
                    policy_files[name] = self._read_policy(settings.policies, name, entries[name])
                except ConfigError as error:
                    yield from error.problems
            yield from policy_problems(list(policy_files.values()), settings)

        problems = list(islice(find_problems(), max_problems))
        if problems:
            self._policy_files = {name: file for name, file in self._policy_files.items() if name in entries}
            raise ConfigError(*problems)
        self._policy_files = dict(policy_files)
        self._files.forget_unused()

        policies_as_written = {file.policy.tenant: file.policy for file in policy_files.values()}
        policies, warnings = correct_unsafe_policies(settings, policies_as_written)
        warnings += _unread_entry_warnings(settings.policies, entries.keys() - policy_files.keys())
        warnings += config_warnings(settings, policies)
        sources = Sources(dict(self._files.contents), self._profiles, policy_files)
        return Config(self._path, settings, policies, tuple(warnings), sources)

    def _update_profiles(self, profiles: dict[str, Profile]) -> None:
        """Take the new profiles, but keep the object of each that is unchanged: policies compare them by identity."""
        for name, profile in self._profiles.items():
            if profiles.get(name) == profile:
                profiles[name] = profile
        self._profiles = profiles

    def _forget_other_folders(self, folder: Path) -> None:
        """Drop the parsed policies if they are from another folder, since their secret files are relative to it."""
        any_file = next(iter(self._policy_files.values()), None)
        if any_file is not None and any_file.folder != folder:
            self._policy_files = {}

    def _list_policy_folder(self, document: Document, folder: Path) -> dict[str, Content]:
        entries = self._files.folder(str(folder))
        if isinstance(entries, int):
            message = f"cannot list the folder {folder}: {describe_failure(entries)}"
            raise ConfigError(document.problem(("policies",), message))
        return entries

    def _policy_names(self, folder: Path, entries: Iterable[str]) -> list[str]:
        names = sorted(name for name in entries if name.lower().endswith(POLICY_SUFFIXES))
        if folder == self._path.parent and self._path.name in names:
            names.remove(self._path.name)
        return names

    def _read_policy(self, folder: Path, name: str, content: Content) -> PolicyFile:
        file = None
        earlier = self._policy_files.get(name)
        if earlier is not None:
            file = update_policy_file(earlier, content, self._profiles, self._files.file)
        if file is None:
            file = read_policy_file(folder, name, content, self._profiles, self._files.file)
            self._on_progress()
        self._policy_files[name] = file
        return file


def _read_settings(document: Document) -> Settings:
    folder = document.path.parent
    default_paths = {
        "policies": folder / "policies",
        "state": folder / "state",
        "ledger": LedgerSettings(spool=folder / "state/spool"),
    }
    return read_as(Settings, document, defaults=default_paths)


def _unread_entry_warnings(folder: Path, names: Iterable[str]) -> Iterator[str]:
    """Warn of whatever in the folder could be mistaken for a policy."""
    for name in sorted(names):
        if not name.lower().endswith((*POLICY_SUFFIXES, ".md")):
            yield f"{folder / name} is not read: a policy is a .yaml or .yml file directly in the folder"
