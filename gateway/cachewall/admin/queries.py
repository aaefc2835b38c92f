"""Reading the query parameters of a request to the admin port."""

import re
from collections.abc import Sequence

from starlette.requests import Request

from cachewall.config.problems import quoted, suggest
from cachewall_wire.errors import invalid


def allow_only(request: Request, *names: str) -> None:
    """Raise `ApiError` if there is any other parameter. A misspelt filter must not give everything."""
    for name in request.query_params:
        if name not in names:
            raise invalid(f"There is no parameter {quoted(name)}; {suggest(name, names)}", name)


def whole_number(request: Request, name: str, default: int) -> int:
    """Return a parameter that is a whole number. Raises `ApiError`."""
    text = request.query_params.get(name, str(default))
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise invalid(f"`{name}` must be a whole number.", name)
    return int(text)


def choice(request: Request, name: str, choices: Sequence[str]) -> str | None:
    """Return a parameter that is one of some words, or None if it is left out. Raises `ApiError`."""
    word = request.query_params.get(name)
    if word is not None and word not in choices:
        raise invalid(f"{name}: {quoted(word)} is not a valid value; {suggest(word, choices)}", name)
    return word
