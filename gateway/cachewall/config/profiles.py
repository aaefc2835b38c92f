"""Resolves profiles, the named sets of defaults that a policy or another profile starts from."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from cachewall.config.document import Document, KeyPath
from cachewall.config.policy import BUILT_IN_PROFILES, Policy, Profile
from cachewall.config.problems import ConfigError, quoted, suggest
from cachewall.config.reader import read_as
from cachewall.config.settings import Settings


def resolve_profiles(document: Document, settings: Settings) -> dict[str, Profile]:
    """Return the built-in profiles and those of cachewall.yaml, each with all that it inherits filled in."""
    resolved = dict(BUILT_IN_PROFILES)
    known_names = [*BUILT_IN_PROFILES, *settings.profiles]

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


def read_policy(document: Document, profiles: Mapping[str, Profile]) -> Policy:
    """Read a tenant's policy, and fill in what it leaves out from the profile that it names."""
    name = _check_profile_name(document, (), _named_profile(document), profiles)
    policy = read_as(Policy, document, defaults=vars(profiles[name]))
    return replace(policy, profile=name)


def _named_profile(document: Document) -> str:
    """Look up a policy's `profile` ahead of the rest. A malformed one is reported when the rest is read."""
    if isinstance(document.root.value, dict):
        node = document.root.value.get("profile")
        if node is not None and isinstance(node.value, str) and not node.is_null:
            return node.value.strip()
    return "standard"


def _check_profile_name(document: Document, keys: KeyPath, name: str, known_names: Collection[str]) -> str:
    """Return the name under which a profile is known, or raise. A built-in one may be written in any case."""
    if name.lower() in BUILT_IN_PROFILES:
        return name.lower()
    if name not in known_names:
        message = f"there is no profile {quoted(name)}; {suggest(name, known_names)}"
        raise ConfigError(document.problem((*keys, "profile"), message))
    return name
