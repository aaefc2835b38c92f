"""Taking what the gateway added to a request out of text that quotes the request."""

from collections.abc import Iterable

MAX_CHARACTERS = 2000
_PIECE = 8


def scrub(text: str, secrets: Iterable[str]) -> str:
    """Validators shorten the values that they quote, so any eight characters of a secret count as it."""
    pieces = {secret[i : i + _PIECE] for secret in secrets for i in range(max(1, len(secret) - _PIECE + 1))}
    text = text[: MAX_CHARACTERS + _PIECE]
    hidden = [False] * len(text)
    for piece in pieces - {""}:
        at = text.find(piece)
        while at >= 0:
            hidden[at : at + len(piece)] = [True] * len(piece)
            at = text.find(piece, at + 1)
    shown = []
    for i, character in enumerate(text[:MAX_CHARACTERS]):
        if not hidden[i]:
            shown.append(character)
        elif i == 0 or not hidden[i - 1]:
            shown.append("[hidden]")
    return "".join(shown)
