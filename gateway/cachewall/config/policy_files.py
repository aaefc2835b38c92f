"""Reads the files of the policies, and keeps from load to load what need not be worked out again."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from cachewall.config.document import KeyPath, ReadFile, parse_document
from cachewall.config.policy import Policy, Profile
from cachewall.config.problems import Problem
from cachewall.config.profiles import WrittenPolicy, apply_profile, read_written_policy
from cachewall.config.scanner import Content


@dataclass(slots=True)
class PolicyFile:
    """A policy, with all that it was made from."""

    folder: Path
    name: str
    content: Content = field(repr=False)
    secret_files: tuple[tuple[str, Content], ...] = field(repr=False)  # those that it names, by path
    written: WrittenPolicy
    profile: Profile
    policy: Policy

    @property
    def path(self) -> Path:
        """Where the file is."""
        return self.folder / self.name

    def problem(self, keys: KeyPath, message: str) -> Problem:
        """Make a problem with the value at `keys`. This parses the file again, since its nodes are not kept."""
        return parse_document(self.path, self.content).problem(keys, message)


def read_policy_file(
    folder: Path, name: str, content: Content, profiles: Mapping[str, Profile], read_file: ReadFile
) -> PolicyFile:
    """Parse a policy, and apply its profile. Raises `ConfigError`."""
    document = parse_document(folder / name, content, read_file)
    written = read_written_policy(document, profiles)
    profile = profiles[written.profile_name]
    secret_files = tuple(document.secret_files.items())
    return PolicyFile(folder, name, content, secret_files, written, profile, apply_profile(written, profile))


def update_policy_file(
    earlier: PolicyFile, content: Content, profiles: Mapping[str, Profile], read_file: ReadFile
) -> PolicyFile | None:
    """Bring an earlier reading of a file up to date without parsing it. Returns None if that cannot be done."""
    if content != earlier.content:
        return None
    for path, secret_content in earlier.secret_files:
        if read_file(path) != secret_content:
            return None
    return with_profile(earlier, profiles)


def with_profile(earlier: PolicyFile, profiles: Mapping[str, Profile]) -> PolicyFile | None:
    """Apply a policy's profile as it is now. Returns None if there is no longer such a profile."""
    profile = profiles.get(earlier.written.profile_name)
    if profile is None:
        return None
    if profile is earlier.profile:
        return earlier
    policy = apply_profile(earlier.written, profile)
    return PolicyFile(
        earlier.folder, earlier.name, earlier.content, earlier.secret_files, earlier.written, profile, policy
    )
