"""Patterns for the escapes that may stand just before a key or a card number.

An escape ends in a letter or a digit, so no word boundary follows it.
"""

_BACKSLASH = r"\\(?:[abefnrtv]|[0-7]{3}|0|x[0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4}|U[0-9A-Fa-f]{8})"  # as in JSON, C and Python
_QUOTED_PRINTABLE = r"=[0-9A-F]{2}"
_SHORT_TERMINAL = r"\x1b[()]?[0-9A-Za-z]"

# The ESC of a terminal's control sequence may be spelt out or lost.
ESCAPE = "|".join(
    [_BACKSLASH, r"%(?:25)*[0-9A-Fa-f]{2}", _QUOTED_PRINTABLE, r"[\[\x{9b}][0-9;:?]*[A-Za-z]", _SHORT_TERMINAL]
)


def escape_for_re(max_leading_digits: int) -> str:
    """Return `ESCAPE` for Python's `re`, to go before a pattern that needs at most so many of the escape's digits.

    A URL that was encoded many times has `%252525`, and `re` must not try the rest of the pattern after each `25`.
    """
    block = "25" * (max_leading_digits // 2 + 1)
    percent = rf"%(?:{block}(?={block}))*+(?:25)*[0-9A-Fa-f]{{2}}"
    parameters = r"[0-9;:?]*+[A-Za-z]"
    return "|".join(
        [_BACKSLASH, percent, _QUOTED_PRINTABLE, rf"\[{parameters}", rf"\xc2\x9b{parameters}", _SHORT_TERMINAL]
    )
