"""The errors that an operator has to mend, and helpers for wording them."""

import difflib
from collections.abc import Iterable
from typing import NamedTuple

_MAX_QUOTED_CHARACTERS = 64
_KEY_PREFIXES = ("cw_", "sk-")
_MIN_SIMILARITY = 0.55
_MAX_LISTED_WORDS = 20


class Problem(NamedTuple):
    """One mistake in a file, with its place."""

    file: str
    line: int | None
    message: str

    def __str__(self) -> str:
        if self.line:
            return f"{self.file}:{self.line}: {self.message}"
        return f"{self.file}: {self.message}"


class StandingProblem(NamedTuple):
    """A mistake that a gateway runs with, since it affects one tenant or one change."""

    problem: Problem
    tenant: str | None = None  # whose policy it is in, if that is known


class ConfigError(Exception):
    """The configuration's files have problems. The message lists them, one to a line."""

    def __init__(self, *problems: Problem) -> None:
        super().__init__("\n".join(str(problem) for problem in problems))
        self.problems = problems


class SetupError(Exception):
    """Something outside the files is wrong, and the operator has to mend it."""


class UsageError(SetupError):
    """A command, or a request to the admin API, cannot do what was asked."""


class OwnTroubleError(SetupError):
    """A file cannot be read because this process is out of descriptors or memory. The file may well be valid."""

    def __init__(self, trouble: str) -> None:
        super().__init__(f"the configuration cannot be read: cachewall is {trouble}")
        self.trouble = trouble


def quoted(text: str) -> str:
    """Quote a user's text for a message. What looks like a credential in the wrong place is not repeated."""
    if len(text) > _MAX_QUOTED_CHARACTERS or text.startswith(_KEY_PREFIXES):
        return "(a value that is not shown)"
    return repr(text)


def suggest(word: str, valid: Iterable[str]) -> str:
    """Write the end of a message about a word that is not among `valid`: the nearest valid one, or else a list."""
    by_lowercase = {candidate.lower(): candidate for candidate in valid}
    if not by_lowercase:
        return "none is defined"
    normalized = word.lower().replace("-", "_")
    nearest = difflib.get_close_matches(normalized, by_lowercase, n=1, cutoff=_MIN_SIMILARITY)
    if nearest:
        return f"did you mean {by_lowercase[nearest[0]]!r}?"
    listed = list(by_lowercase.values())[:_MAX_LISTED_WORDS]
    return "expected one of " + ", ".join(listed)
