"""Loads cachewall.yaml and the policies that it points to, as one consistent whole."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from cachewall.config.accounts import correct_unsafe_policies
from cachewall.config.document import Document, describe_failure, parse_document
from cachewall.config.files import FileCopies
from cachewall.config.policy import Policy, Profile
from cachewall.config.policy_files import PolicyFile, read_policy_file, update_policy_file, with_profile
from cachewall.config.problems import ConfigError, Problem, StandingProblem
from cachewall.config.profiles import default_policy, resolve_profiles
from cachewall.config.reader import read_as
from cachewall.config.scanner import POLICY_SUFFIXES, Content, Contents, FileScanner, read_content
from cachewall.config.selection import locate, select_policies
from cachewall.config.settings import LedgerSettings, Settings
from cachewall.config.validation import default_profile_problems, settings_problems
from cachewall.config.warnings import config_warnings

_MAX_PROBLEMS = 20  # that a reload reports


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
    problems: tuple[StandingProblem, ...] = ()  # why some of the files or of the managed tenants are not in force
    former_tenants: frozenset[str] = frozenset()  # managed once, and so not to be given a default profile


class _Basis(NamedTuple):
    """Settings, and the entries of the folder of policies that they name."""

    settings: Settings
    profiles: Mapping[str, Profile]
    entries: Mapping[str, Content]


def load_config(path: Path) -> Config:
    """Load and check a whole configuration.

    Raises `ConfigError` with every problem that can be told apart from the others.
    """
    return Loader(path, FileCopies({}, FileScanner({}))).load()


def load_valid_part(path: Path) -> Config:
    """Load a configuration without its broken policies, so that they keep an operator from no other tenant."""
    return Loader(path, FileCopies({}, FileScanner({}))).load(allow_broken_policies=True)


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

    def load(self, *, allow_broken_policies: bool = False) -> Config:
        """Load and check the whole configuration. Raises `ConfigError`."""
        basis, problems = self._read_basis()
        files, policy_problems = self._read_policies(basis, last_good={})
        if problems or (policy_problems and not allow_broken_policies):
            raise ConfigError(*problems, *(each.problem for each in policy_problems))
        return self._assemble(basis, files, policy_problems)

    def reload(self, in_force: Config) -> Config:
        """Take every change that is valid. The result's `problems` say why the others were not taken.

        A broken policy keeps its last good version. cachewall.yaml keeps its own if it is broken, or if it would leave
        a tenant with no valid policy; changes to the policies are then still taken.
        """
        last_good = in_force.sources.policy_files
        try:
            basis, settings_errors = self._read_basis()
            if settings_errors:
                raise ConfigError(*settings_errors)
        except ConfigError as error:
            problems = [StandingProblem(problem) for problem in error.problems]
        else:
            is_same_folder = basis.settings.policies == in_force.settings.policies
            files, problems = self._read_policies(basis, last_good if is_same_folder else {}, _MAX_PROBLEMS)
            if all(name in files for name in last_good if name in basis.entries):
                return self._assemble(basis, files, problems)

        entries = self._files.folder(str(in_force.settings.policies))
        if isinstance(entries, int):
            return replace(in_force, problems=tuple(problems[:_MAX_PROBLEMS]))
        basis = _Basis(in_force.settings, in_force.sources.profiles, entries)
        files, more_problems = self._read_policies(basis, last_good, _MAX_PROBLEMS)
        return self._assemble(basis, files, list(dict.fromkeys(problems + more_problems))[:_MAX_PROBLEMS])

    def _read_basis(self) -> tuple[_Basis, list[Problem]]:
        """Read cachewall.yaml. Returns the problems that leave the policies readable, and raises for any other."""
        self._files.start_load()
        document = parse_document(self._path, self._files.file(str(self._path)), self._files.file)
        settings = _read_settings(document)
        self._update_profiles(resolve_profiles(document, settings))
        entries = self._list_policy_folder(document, settings.policies)
        problems = [*settings_problems(document, settings)]
        problems += default_profile_problems(document, settings, self._profiles)
        return _Basis(settings, self._profiles, entries), problems

    def _read_policies(
        self, basis: _Basis, last_good: Mapping[str, PolicyFile], max_problems: int | None = None
    ) -> tuple[dict[str, PolicyFile], list[StandingProblem]]:
        """Return the policies that are valid together, by the names of their files, and why any other is not."""
        folder = basis.settings.policies
        self._forget_other_folders(folder)
        self._policy_files = {name: file for name, file in self._policy_files.items() if name in basis.entries}
        fallbacks = {}
        for name, file in last_good.items():
            if current := with_profile(file, basis.profiles):
                fallbacks[name] = current

        candidates = {}
        problems = []
        for name in self._policy_names(folder, basis.entries):
            try:
                candidates[name] = self._read_policy(basis, name)
            except ConfigError as error:
                tenant = last_good[name].policy.tenant if name in last_good else None
                problems += [StandingProblem(problem, tenant) for problem in error.problems]
                if name in fallbacks:
                    candidates[name] = fallbacks[name]
        files, conflicts = select_policies(candidates, fallbacks, basis.settings)
        problems += map(locate, conflicts[:max_problems])
        return files, list(dict.fromkeys(problems))[:max_problems]

    def _assemble(self, basis: _Basis, files: dict[str, PolicyFile], problems: list[StandingProblem]) -> Config:
        settings = basis.settings
        if not problems:  # Otherwise a file that is not in use just now may be what mends them.
            self._files.forget_unused()
        policies_as_written = {file.policy.tenant: file.policy for file in files.values()}
        for issuer in settings.issuers:
            if default := default_policy(issuer, basis.profiles):
                policies_as_written[default.tenant] = default
        policies, warnings = correct_unsafe_policies(settings, policies_as_written)
        warnings += _unread_entry_warnings(settings.policies, basis.entries.keys() - files.keys())
        warnings += config_warnings(settings, policies)
        sources = Sources(dict(self._files.contents), basis.profiles, files)
        return Config(self._path, settings, policies, tuple(warnings), sources, tuple(problems))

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

    def _read_policy(self, basis: _Basis, name: str) -> PolicyFile:
        content = basis.entries[name]
        file = None
        earlier = self._policy_files.get(name)
        if earlier is not None:
            file = update_policy_file(earlier, content, basis.profiles, self._files.file)
        if file is None:
            self._on_progress()
            file = read_policy_file(basis.settings.policies, name, content, basis.profiles, self._files.file)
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
