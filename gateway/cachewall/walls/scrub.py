"""Taking what the gateway added to a request out of text that quotes the request."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from cachewall.walls.slices import concatenate, slices_of
from cachewall_wire.long_job import checkpoint

HIDDEN = "[hidden]"
MAX_CHARACTERS = 2000

_FRAGMENT_CHARACTERS = 8
# It starts a word, and has a digit or is longer than words are, unlike `Georg_Cantor` and `proj_layout`.
_ACCOUNT_ID = re.compile(
    r"(?<![A-Za-z0-9])(org[-_]|proj_|wrkspc_)(?=[A-Za-z]{0,19}[0-9]|[A-Za-z]{20})[A-Za-z0-9]{6,64}"
)
_BEARER_TOKEN = re.compile(r"(?<=Bearer )eyJ[\w.-]+|ya29\.[\w.-]{16,}")  # Entra's and Google's, which no route has


class Secrets(NamedTuple):
    """What a provider's own words must not show to a tenant."""

    keys: Sequence[str] = ()  # the account's credentials
    injected: Sequence[str] = ()  # the salts, hints and ids that the gateway added to the request

    def hide_key_in(self, text: str) -> str:
        """Return a text without the account's credential.

        That goes only whole: matching its pieces in text that a tenant wrote would let it be guessed.
        """
        for key in self.keys:
            text = text.replace(key, HIDDEN)
        return _hide_matches(_BEARER_TOKEN, text)

    def hide_in(self, text: str) -> str:
        """Return a text of any length, with each whole secret and each id of an account replaced by `[hidden]`."""
        if len(text) < _FRAGMENT_CHARACTERS:
            return text
        text = self.hide_key_in(text)
        for secret in self.injected:
            checkpoint()
            if len(secret) >= _FRAGMENT_CHARACTERS:
                text = text.replace(secret, HIDDEN)
        return _hide_matches(_ACCOUNT_ID, text)


def scrub(text: str, secrets: Iterable[str]) -> str:
    """Return the start of `text`, with each stretch that belongs to a secret replaced by `[hidden]`.

    Validators shorten the values that they quote, so any eight characters of a secret count as it.
    """
    # The search goes past the cut, to find a fragment that straddles it.
    searched = text[: MAX_CHARACTERS + _FRAGMENT_CHARACTERS]
    hidden_positions = _positions_of(_fragments_in(searched, secrets), searched)
    pieces = []
    for position, character in enumerate(text[:MAX_CHARACTERS]):
        if position not in hidden_positions:
            pieces.append(character)
        elif position - 1 not in hidden_positions:
            pieces.append(HIDDEN)
    return "".join(pieces)


def _hide_matches(pattern: re.Pattern[str], text: str) -> str:
    return concatenate(pattern.sub(HIDDEN, piece) for piece in slices_of(text))


def _fragments_in(text: str, secrets: Iterable[str]) -> set[str]:
    """Return the runs of eight characters in the secrets that the text has too. A shorter secret is one fragment."""
    runs_in_text = set(_runs_of(text))
    fragments: set[str] = set()
    for secret in filter(None, secrets):
        checkpoint()
        if len(secret) >= _FRAGMENT_CHARACTERS:
            fragments.update(run for run in _runs_of(secret) if run in runs_in_text)
        elif secret in text:
            fragments.add(secret)
    return fragments


def _runs_of(text: str) -> Iterator[str]:
    for start in range(len(text) - _FRAGMENT_CHARACTERS + 1):
        yield text[start : start + _FRAGMENT_CHARACTERS]


def _positions_of(fragments: set[str], text: str) -> set[int]:
    """Return the position of every character of `text` that is part of one of the fragments."""
    positions: set[int] = set()
    for fragment in fragments:
        start = text.find(fragment)
        while start >= 0:
            positions.update(range(start, start + len(fragment)))
            start = text.find(fragment, start + 1)
    return positions
