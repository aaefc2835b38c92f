"""Following JSON that comes in pieces, just far enough to know when it is complete."""

import re

from cachewall.walls.slices import slices_of

_STRUCTURE = re.compile(r'\\.?|["{}\[\]]', re.DOTALL)


class JsonProgress:
    """How far an object or an array has come. It keeps none of the text."""

    __slots__ = ("_depth", "_in_escape", "_in_string", "has_text", "is_complete")

    def __init__(self) -> None:
        self.has_text = False
        self.is_complete = False
        self._depth = 0
        self._in_string = False
        self._in_escape = False

    def add(self, text: str) -> None:
        """Follow the next piece."""
        for piece in slices_of(text):
            self.has_text = True
            start = int(self._in_escape)
            self._in_escape = False
            for mark in _STRUCTURE.findall(piece, start):
                self._follow(mark)

    def _follow(self, mark: str) -> None:
        if mark == '"':
            self._in_string = not self._in_string
        elif mark == "\\":  # at the very end of its piece
            self._in_escape = True
        elif self._in_string:
            return
        elif mark in ("{", "["):
            self._depth += 1
            self.is_complete = False
        elif mark in ("}", "]"):
            self._depth -= 1
            self.is_complete = self._depth == 0


def is_complete_json(text: str) -> bool:
    """Return whether a text closes every object and array that it opens, and opens at least one."""
    progress = JsonProgress()
    progress.add(text)
    return progress.is_complete
