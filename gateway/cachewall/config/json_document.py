"""Reads a request's JSON as a document, so that it gets the same checks and messages as a file."""

import json
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from cachewall.config.document import Document, KeyPath, format_key_path
from cachewall.config.json_members import DuplicateKeyError, unique_members
from cachewall.config.nodes import Node
from cachewall.config.problems import ConfigError, Problem
from cachewall.config.scanner import read_content

WHOLE_BODY = "the body"  # the place of a problem that is with no one key


@dataclass(frozen=True)
class JsonDocument(Document):
    """A document that is not from a file. Its problems have the path of a key where a file's name would be."""

    def problem(self, keys: KeyPath, message: str) -> Problem:
        """Make a problem with the value at `keys`."""
        return Problem(format_key_path(keys) or WHOLE_BODY, None, message)


def parse_json_document(data: bytes) -> Document:
    """Parse a JSON object. Raises `ConfigError`."""
    try:
        root = _node_of(json.loads(data, object_pairs_hook=unique_members, parse_float=Decimal))
    except DuplicateKeyError as error:
        raise ConfigError(Problem(WHOLE_BODY, None, str(error))) from None
    except (ValueError, ArithmeticError, RecursionError) as error:
        raise ConfigError(Problem(WHOLE_BODY, None, f"is not valid JSON: {error}")) from None
    if not isinstance(root.value, dict):
        raise ConfigError(Problem(WHOLE_BODY, None, "must be a JSON object"))
    return JsonDocument(Path(), root, read_content, holds_secrets=True)


def _node_of(value: object) -> Node:
    if isinstance(value, dict):
        return Node({_checked(key): _node_of(item) for key, item in value.items()}, line=1)
    if isinstance(value, list):
        return Node([_node_of(item) for item in value], line=1)
    if isinstance(value, str):
        return Node(_checked(value), line=1)
    if isinstance(value, Decimal):  # In JSON, 2.500 cannot mean thousands.
        return Node(str(value.normalize()), line=1, plain=True)
    return Node(json.dumps(value), line=1, plain=True)


def _checked(text: str) -> str:
    """Return the text, or raise `ValueError` if it has half of a surrogate pair, which nothing could store."""
    return text.encode().decode()
