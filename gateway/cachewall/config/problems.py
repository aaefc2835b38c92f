"""What is wrong with a file, and where."""

import difflib
from collections.abc import Iterable
from typing import NamedTuple


class Problem(NamedTuple):
    file: str
    line: int | None
    message: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.message}" if self.line else f"{self.file}: {self.message}"


class ConfigError(Exception):
    def __init__(self, *problems: Problem) -> None:
        super().__init__("\n".join(map(str, problems)))
        self.problems = problems


def quoted(text: str) -> str:
    """A user's word for a message. What looks like a credential in the wrong place is not repeated."""
    if len(text) > 64 or text.startswith(("cw_", "sk-")):
        return "(a value that is not shown)"
    return repr(text)


def suggest(word: str, valid: Iterable[str]) -> str:
    """The end of a message about a word that is not among `valid`."""
    words = {candidate.lower(): candidate for candidate in valid}
    if nearest := difflib.get_close_matches(word.lower().replace("-", "_"), words, n=1, cutoff=0.55):
        return f"did you mean {words[nearest[0]]!r}?"
    if not words:
        return "none is defined"
    return "expected one of " + ", ".join(list(words.values())[:20])


class SetupError(Exception):
    """Something outside the files that the operator has to mend."""
