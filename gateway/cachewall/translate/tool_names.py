"""The names of tools and the ids of calls, which each dialect limits in its own way.

Only what the other side would refuse is changed, and always in the same way, so a history never changes.
"""

import base64
import re
from collections.abc import Iterable
from contextlib import suppress
from hashlib import sha256
from typing import NamedTuple

from cachewall_wire.long_job import checkpoint

_UNUSUAL_CHARACTER = re.compile(r"[^A-Za-z0-9_-]")
_HASH_CHARACTERS = 10
_ENCODED_ID_PREFIX = "cw64_"
_MAX_ENCODED_ID_CHARACTERS = 1024


class ToolName(NamedTuple):
    """A tool's name as the client has it. Only Responses has namespaces."""

    name: str
    namespace: str | None = None


class ToolNames:
    """The names under which an upstream knows one request's tools. A name is looked up, and never taken apart."""

    def __init__(self, max_characters: int, offered: Iterable[ToolName], freeform: Iterable[ToolName]) -> None:
        self._max_characters = max_characters
        self._freeform = set(freeform)
        self._upstream_names: dict[ToolName, str] = {}
        self._client_names: dict[str, ToolName] = {}
        for tool in offered:
            checkpoint()
            self.for_upstream(tool)

    def for_upstream(self, tool: ToolName) -> str:
        """Return the name to send."""
        if tool not in self._upstream_names:
            name = tool.name
            if tool.namespace:
                name = f"{tool.namespace.removesuffix('__')}__{name}"
            name = fitted(name, self._max_characters)
            if name in self._client_names:
                name = with_hash(name, repr(tuple(tool)), self._max_characters)
            self._upstream_names[tool] = name
            self._client_names[name] = tool
        return self._upstream_names[tool]

    def for_client(self, name: str) -> ToolName:
        """Return the tool that a reply calls. A name that the model made up stays as it is."""
        return self._client_names.get(name) or ToolName(name)

    def is_freeform(self, tool: ToolName) -> bool:
        return tool in self._freeform


def fitted(name: str, max_characters: int) -> str:
    """Return a name or an id that has only letters, digits, `_` and `-`, and is short enough."""
    if 0 < len(name) <= max_characters and not _UNUSUAL_CHARACTER.search(name):
        return name
    return with_hash(name, name, max_characters)


def shortened(call_id: str, max_characters: int) -> str:
    """Return an id that is short enough, for a dialect that takes any characters in one."""
    if len(call_id) <= max_characters:
        return call_id
    return with_hash(call_id, call_id, max_characters)


def with_hash(name: str, hashed: str, max_characters: int) -> str:
    """Return the start of a name in plain characters, and then a hash of `hashed`."""
    start = _UNUSUAL_CHARACTER.sub("_", name[: max_characters - _HASH_CHARACTERS - 1])
    return f"{start}_{digest(hashed)[:_HASH_CHARACTERS]}"


def digest(text: str) -> str:
    """Return the SHA-256 of a text, in hexadecimal."""
    return sha256(text.encode()).hexdigest()


def id_for_messages_client(call_id: str) -> str:
    """Return an id that Anthropic too would take, and from which `original_id` gets the upstream's own back."""
    if not _UNUSUAL_CHARACTER.search(call_id):
        return call_id
    return _ENCODED_ID_PREFIX + base64.urlsafe_b64encode(call_id.encode()).decode().rstrip("=")


def original_id(call_id: str) -> str:
    """Undo `id_for_messages_client`, since some models expect an id in the very form that they wrote."""
    if call_id.startswith(_ENCODED_ID_PREFIX) and len(call_id) <= _MAX_ENCODED_ID_CHARACTERS:
        with suppress(ValueError):
            return base64.urlsafe_b64decode(call_id.removeprefix(_ENCODED_ID_PREFIX) + "==").decode()
    return call_id
