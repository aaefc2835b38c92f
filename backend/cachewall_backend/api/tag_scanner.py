"""Passing on a text as it is generated, up to a tag that may be split between its pieces."""

from collections.abc import Sequence

from cachewall_backend.engine.text import find_first, length_before_partial_match


class TagScanner:
    """Passes text until one of the tags appears. White space waits too, since it may turn out to lead to a tag."""

    def __init__(self, tags: Sequence[str]) -> None:
        self.rest: str | None = None  # once a tag has appeared: the text from that tag on
        self._tags = tags
        self._spaces: list[str] = []
        self._partial_tag = ""

    def push(self, text: str) -> str:
        """Add text, and return the part that is now known to come before any tag and the space that leads to it."""
        text = self._partial_tag + text
        end = find_first(text, self._tags)
        if end is None:
            end = length_before_partial_match(text, self._tags)
            self._partial_tag = text[end:]
        else:
            self._partial_tag = ""
            self.rest = text[end:]
        passed = text[:end].rstrip()
        spaces = text[len(passed) : end]
        if passed:
            passed = "".join(self._spaces) + passed
            self._spaces.clear()
        self._spaces.append(spaces)
        return passed

    def held(self) -> str:
        """Return the text that has not been passed, but for `rest`."""
        return "".join(self._spaces) + self._partial_tag
