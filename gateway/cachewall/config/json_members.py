"""Refuses a JSON object that has a key twice, of which `json.loads` would silently keep the last."""

from typing import Any

from cachewall.config.problems import quoted


class DuplicateKeyError(ValueError):
    """An object has a key twice. The message can follow the name of the file or the body in a sentence."""


def unique_members(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build an object, as the `object_pairs_hook` of `json.loads`. Raises `DuplicateKeyError`."""
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise DuplicateKeyError(f"has the key {quoted(key)} twice in one object")
        members[key] = value
    return members
