"""Reading JSON with the slips that small models make, where their meaning is plain.

It forgives single quotes, bare keys, Python's constants, comments, raw line breaks and unknown escapes in strings,
commas that are missing or left over, and closing brackets that are missing at the end. It never guesses at a value.
It runs on the event loop, on text that a sender can steer, so it makes one pass and never goes back.
"""

import json
import re
from typing import Any

_MAX_DEPTH = 100

_BLANKS = re.compile(r"(?:\s+|//[^\n]*|/\*[^*]*\*/)*+")
_STRING = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'""", re.DOTALL)
_ESCAPE_OR_QUOTE = re.compile(r'(?P<valid>\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4}))|\\\'|\\|"')
_NUMBER = re.compile(r"-?\d{1,1000}(?:\.\d+)?(?:[eE][+-]?\d+)?(?![\w.-])")
_WORD = re.compile(r"[\w$-]+")
_CONSTANTS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
_RESPELLED = {"\\'": "'", "\\": "\\\\", '"': '\\"'}


class LenientReader:
    """Reads one value from `text[start:end]`. Afterwards `position` is where it ended, or where it went wrong.

    Missing closing brackets are forgiven only if `is_whole`, which says that the text was not cut off at `end`.
    """

    def __init__(self, text: str, start: int, end: int, *, is_whole: bool) -> None:
        self.position = start
        self._text = text
        self._end = end
        self._is_whole = is_whole

    def value(self, depth: int = 0) -> Any:
        """Return the next value, or raise `ValueError`."""
        if depth > _MAX_DEPTH:
            raise ValueError("the value is nested too deeply")
        if self._take("{"):
            return self._object(depth)
        if self._take("["):
            return self._array(depth)
        if string := self._match(_STRING):
            return _decode_string(string)
        if number := self._match(_NUMBER):
            return json.loads(number)
        word = self._match(_WORD)
        if word not in _CONSTANTS:
            raise ValueError("a value is missing")
        return _CONSTANTS[word]

    def _object(self, depth: int) -> dict[str, Any]:
        members = {}
        while not self._closes("}"):
            string = self._match(_STRING)
            key = _decode_string(string) if string else self._match(_WORD)
            if not (string or key) or not self._take(":"):
                raise ValueError("a key or its colon is missing")
            members[key] = self.value(depth + 1)
        return members

    def _array(self, depth: int) -> list[Any]:
        elements = []
        while not self._closes("]"):
            elements.append(self.value(depth + 1))
        return elements

    def _closes(self, bracket: str) -> bool:
        """Pass any commas, and return whether the object or array ends here."""
        while self._take(","):
            pass
        return self._take(bracket) or (self._is_whole and self.position == self._end)

    def _take(self, character: str) -> bool:
        """Pass any blanks, and then the character if it is next."""
        self._match(_BLANKS)
        if not self._text.startswith(character, self.position, self._end):
            return False
        self.position += 1
        return True

    def _match(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self._text, self.position, self._end)
        if match is None:
            return ""
        self.position = match.end()
        return match[0]


def _decode_string(quoted: str) -> str:
    body = _ESCAPE_OR_QUOTE.sub(lambda match: match["valid"] or _RESPELLED[match[0]], quoted[1:-1])
    text: str = json.loads(f'"{body}"', strict=False)
    return text
