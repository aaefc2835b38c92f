"""Resolves profiles, the named sets of defaults that a policy or another profile starts from."""

from collections.abc import Collection, Mapping
from dataclasses import is_dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

from cachewall.config.document import Document, KeyPath
from cachewall.config.policy import (
    BUILT_IN_PROFILES,
    REPLACEABLE_PROFILES,
    DefaultPolicy,
    Policy,
    Profile,
    default_name,
)
from cachewall.config.problems import ConfigError, quoted, suggest
from cachewall.config.reader import read_as
from cachewall.config.settings import Issuer, Settings

_INHERITED: Any = object()  # stands for a value that a policy's file leaves to its profile
# The class of each key, such as `limits`, that has keys of its own.
SECTIONS: dict[str, Any] = {name: type(value) for name, value in vars(Profile()).items() if is_dataclass(value)}


class WrittenPolicy(NamedTuple):
    """What a policy's file itself says. With this, a changed profile is applied without parsing the file again."""

    profile_name: str
    values: dict[str, Any]  # by key; a section is a tuple of its own keys and values


def resolve_profiles(document: Document, settings: Settings) -> dict[str, Profile]:
    """Return the built-in profiles and those of cachewall.yaml, each with all that it inherits filled in."""
    own_names = {name.lower() for name in settings.profiles}
    resolved = BUILT_IN_PROFILES | {name: each for name, each in REPLACEABLE_PROFILES.items() if name not in own_names}
    known_names = [*resolved, *settings.profiles]

    def resolve(name: str, descendants: tuple[str, ...]) -> Profile:
        keys = ("profiles", name)
        if name in descendants:
            raise ConfigError(document.problem((*keys, "profile"), "profiles start from each other in a circle"))
        if name not in resolved:
            parent_name = _check_profile_name(document, keys, settings.profiles[name].profile, known_names)
            parent = resolve(parent_name, (*descendants, name))
            resolved[name] = read_as(Profile, document, defaults=vars(parent), keys=keys)
        return resolved[name]

    for name in settings.profiles:
        if name.lower() in BUILT_IN_PROFILES:
            raise ConfigError(document.problem(("profiles", name), "a built-in profile cannot be redefined"))
        resolve(name, descendants=())
    return resolved


def default_policy(issuer: Issuer, profiles: Mapping[str, Profile]) -> DefaultPolicy | None:
    """Return the policy that stands for an issuer's tenants that have none. Raises `ValueError` for a wrong name."""
    if issuer.default_profile is None:
        return None
    name = _known_name(issuer.default_profile, profiles)
    values: dict[str, Any] = vars(profiles[name]) | {"profile": name}
    return DefaultPolicy(**values, tenant=default_name(name))


def read_written_policy(document: Document, profile_names: Collection[str]) -> WrittenPolicy:
    """Read a tenant's policy, all but what it leaves to the profile that it names."""
    name = _check_profile_name(document, (), _named_profile(document), profile_names)
    values = _written_values(read_as(Policy, document, defaults=_all_inherited()))
    for key in SECTIONS:
        section = _written_values(values.pop(key))
        if section:
            values[key] = tuple(section.items())
    values["profile"] = name
    return WrittenPolicy(name, values)


def apply_profile(written: WrittenPolicy, profile: Profile) -> Policy:
    """Fill in what a policy leaves out from a profile. A section is filled in key by key."""
    inherited = vars(profile)
    values = inherited | written.values
    for key in SECTIONS:
        if key in written.values:
            values[key] = _override(inherited[key], written.values[key])
    return Policy(**values)


@lru_cache(maxsize=1024)
def _override(section: Any, entries: tuple[tuple[str, Any], ...]) -> Any:
    """Return a section with some of its values replaced. Many policies replace the same ones."""
    return type(section)(**(vars(section) | dict(entries)))


@cache
def _all_inherited() -> dict[str, Any]:
    """Return the fields of a profile that has `_INHERITED` for every value."""
    values = dict.fromkeys(vars(Profile()), _INHERITED)
    for key, section_type in SECTIONS.items():
        values[key] = section_type(**dict.fromkeys(vars(section_type()), _INHERITED))
    return values


def _written_values(section: object) -> dict[str, Any]:
    return {key: value for key, value in vars(section).items() if value is not _INHERITED}


def _named_profile(document: Document) -> str:
    """Look up a policy's `profile` ahead of the rest. A malformed one is reported when the rest is read."""
    if isinstance(document.root.value, dict):
        node = document.root.value.get("profile")
        if node is not None and isinstance(node.value, str) and not node.is_null:
            return node.value.strip()
    return "standard"


def _check_profile_name(document: Document, keys: KeyPath, name: str, known_names: Collection[str]) -> str:
    try:
        return _known_name(name, known_names)
    except ValueError as error:
        raise ConfigError(document.problem((*keys, "profile"), str(error))) from None


def _known_name(name: str, known_names: Collection[str]) -> str:
    """Return the name under which a profile is known, or raise. A built-in one may be written in any case."""
    if name.lower() in BUILT_IN_PROFILES:
        return name.lower()
    if name not in known_names and name.lower() in REPLACEABLE_PROFILES and name.lower() in known_names:
        return name.lower()
    if name not in known_names:
        raise ValueError(f"there is no profile {quoted(name)}; {suggest(name, known_names)}")
    return name
