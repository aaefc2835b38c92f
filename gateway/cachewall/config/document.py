"""Reads a YAML file, in whichever way an editor saved it, and points to places in it."""

import codecs
import errno
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from cachewall.config.nodes import Node, parse_yaml
from cachewall.config.problems import ConfigError, OwnTroubleError, Problem
from cachewall.config.scanner import MAX_FILE_BYTES, READ_TIMEOUT_S, Content, read_content
from cachewall_wire.own_troubles import own_trouble

ReadFile = Callable[[str], Content]  # takes a path
KeyPath = tuple[str | int, ...]  # the keys and list indexes that lead from a document's root to a value

_ENCODING_BY_BOM = {  # UTF-32 comes first, since its little-endian mark starts with UTF-16's.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_LOOKALIKES = {
    "\t": "a tab; indent with spaces",
    "\u00a0": "a no-break space; use a plain one",
    "\u200b": "a zero-width space; delete it",
    **dict.fromkeys("\u2018\u2019\u201c\u201d", "a typographic quote; use a straight one"),
}


@dataclass(frozen=True)
class Document:
    """A parsed YAML file."""

    path: Path
    root: Node
    read_file: ReadFile  # for the secret files that it names
    secret_files: dict[str, Content] = field(default_factory=dict, repr=False)  # those that were read, by path
    holds_secrets: bool = False  # It gives its secrets as values, and may name no file or variable.

    def read_named_file(self, path: Path) -> str:
        """Read a file that the document names. Raises as `read_text` does."""
        content = self.read_file(str(path))
        self.secret_files[str(path)] = content
        return _decode(content)

    def problem(self, keys: KeyPath, message: str) -> Problem:
        """Make a problem with the value at `keys`, on the line of the deepest of those keys that the file has."""
        place = format_key_path(keys)
        if place:
            message = f"{place}: {message}"
        return Problem(str(self.path), self.deepest_node(keys).line, message)

    def deepest_node(self, keys: KeyPath) -> Node:
        """Follow `keys` from the root for as long as the file has them."""
        node = self.root
        for key in keys:
            if isinstance(node.value, dict) and key in node.value:
                node = node.value[str(key)]
            elif isinstance(node.value, list) and isinstance(key, int):
                node = node.value[key]
            else:
                break
        return node


def parse_document(path: Path, content: Content, read_file: ReadFile = read_content) -> Document:
    """Parse the content of a file that holds exactly one YAML document. Raises `ConfigError`."""
    try:
        text = _decode(content)
    except ValueError as error:
        raise ConfigError(Problem(str(path), None, str(error))) from None
    try:
        roots = [root for root in parse_yaml(path, text) if not root.is_null]
    except yaml.YAMLError as error:
        raise ConfigError(_syntax_problem(path, text, error)) from None
    if not roots:
        raise ConfigError(Problem(str(path), None, "is empty"))
    if len(roots) > 1:
        raise ConfigError(Problem(str(path), roots[1].line, "a second YAML document; keep one in each file"))
    return Document(path, roots[0], read_file)


def read_text(path: Path) -> str:
    """Read a file's text, in whichever Unicode encoding it was saved.

    Raises `ValueError` with a reason that can follow the file's name in a sentence.
    """
    return _decode(read_content(str(path)))


def describe_failure(error_number: int) -> str:
    """Say why a file or a folder could not be read. Raises `OwnTroubleError` if that was not its fault."""
    reason = os.strerror(error_number)
    trouble = own_trouble(OSError(error_number, reason))
    if trouble is not None:
        raise OwnTroubleError(trouble)
    if error_number == errno.ETIMEDOUT:
        return f"no answer in {READ_TIMEOUT_S} s"
    return reason


def describe_lookalike(text: str) -> str | None:
    """Name a character in `text` that word processors and web pages put in place of a plain one, if there is any."""
    if text.isascii() and "\t" not in text:
        return None
    for character, description in _LOOKALIKES.items():
        if character in text:
            return description
    return None


def _decode(data: Content) -> str:
    if isinstance(data, int):
        raise ValueError(f"cannot be read: {describe_failure(data)}")
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"is larger than {MAX_FILE_BYTES} bytes")
    return decode_text(data)


def decode_text(data: bytes) -> str:
    """Decode a file of any size. Raises as `read_text` does."""
    try:
        return data.decode(_detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"is not UTF-8 or UTF-16 text (see line {line}); save it as UTF-8") from None


def _detect_encoding(data: bytes) -> str:
    for bom, encoding in _ENCODING_BY_BOM.items():
        if data.startswith(bom):
            return encoding
    # Without a mark, UTF-16 shows in the zero byte of the first ASCII character.
    if data.startswith(b"\0"):
        return "utf-16-be"
    if data.startswith(b"\0", 1):
        return "utf-16-le"
    return "utf-8-sig"


def format_key_path(keys: KeyPath) -> str:
    """Write keys as `models.chat.fallbacks[0]`."""
    text = ""
    for key in keys:
        if isinstance(key, int):
            text += f"[{key}]"
        else:
            text += f".{key}"
    return text.removeprefix(".")


def _syntax_problem(path: Path, text: str, error: yaml.YAMLError) -> Problem:
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return Problem(str(path), None, "is not valid YAML: it holds a control character")
    message = f"not valid YAML: {error.problem}"
    if error.context and error.context_mark:
        message += f" ({error.context} from line {error.context_mark.line + 1})"

    line_index = error.problem_mark.line
    previous_index = max(0, line_index - 1)
    nearby_lines = text.splitlines()[previous_index : line_index + 1]
    lookalike = describe_lookalike("".join(nearby_lines))
    if lookalike:
        message += f"; there is {lookalike}"
    elif any(line.startswith("```") for line in nearby_lines):
        message += "; remove the lines of Markdown's code fence (```)"
    return Problem(str(path), line_index + 1, message)
