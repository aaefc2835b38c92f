"""Taking what the gateway added to a request out of text that quotes the request."""

from collections.abc import Iterable

MAX_CHARACTERS = 2000

_FRAGMENT_CHARACTERS = 8


def scrub(text: str, secrets: Iterable[str]) -> str:
    """Return the start of `text`, with each stretch that belongs to a secret replaced by `[hidden]`.

    Validators shorten the values that they quote, so any eight characters of a secret count as it.
    """
    # The search goes past the cut, to find a fragment that straddles it.
    hidden_positions = _positions_of(_fragments_of(secrets), text[: MAX_CHARACTERS + _FRAGMENT_CHARACTERS])
    pieces = []
    for position, character in enumerate(text[:MAX_CHARACTERS]):
        if position not in hidden_positions:
            pieces.append(character)
        elif position - 1 not in hidden_positions:
            pieces.append("[hidden]")
    return "".join(pieces)


def _fragments_of(secrets: Iterable[str]) -> set[str]:
    """Return every run of eight characters in the secrets. A shorter secret is one fragment."""
    fragments = set()
    for secret in filter(None, secrets):
        last_start = max(0, len(secret) - _FRAGMENT_CHARACTERS)
        for start in range(last_start + 1):
            fragments.add(secret[start : start + _FRAGMENT_CHARACTERS])
    return fragments


def _positions_of(fragments: set[str], text: str) -> set[int]:
    """Return the position of every character of `text` that is part of one of the fragments."""
    positions: set[int] = set()
    for fragment in fragments:
        start = text.find(fragment)
        while start >= 0:
            positions.update(range(start, start + len(fragment)))
            start = text.find(fragment, start + 1)
    return positions
