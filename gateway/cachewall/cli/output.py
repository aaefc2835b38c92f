"""Writing to a terminal. Text from files and from users is shown as text, never as markup or escapes."""

import sys
from collections.abc import Iterable, Sequence

import msgspec


class UsageError(Exception):
    """The command cannot do what was asked. It exits with status 2."""


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def print_error(message: str) -> None:
    print(f"error: {printable(message)}", file=sys.stderr)


def print_json(value: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(value)).decode())


def print_table(rows: Iterable[Sequence[str]], *, indent: str = "", right_from: int | None = None) -> None:
    """Aligned columns that are never cut or wrapped. Columns from `right_from` on hold numbers."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (
            cell.ljust(width) if right_from is None or i < right_from else cell.rjust(width)
            for i, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        print((indent + "  ".join(padded)).rstrip())
