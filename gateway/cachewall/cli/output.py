"""Writing to a terminal. Text from files and from users is shown as text, never as markup, escapes or formulas."""

import csv
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from typing import Literal

import msgspec

from cachewall.config.problems import ConfigError, SetupError
from cachewall_wire.errors import UnsupportedLibraryError

Format = Literal["table", "json", "csv"]

_FORMULA = tuple("=+-@\uff1d\uff0b\uff0d\uff20")  # and their full-width forms
_JSON = msgspec.json.Encoder(decimal_format="number")


class UsageError(SetupError):
    """The command cannot do what was asked."""


@contextmanager
def usage_errors() -> Iterator[None]:
    """Print what the operator has to mend, and exit with status 2."""
    try:
        yield
    except ConfigError as error:
        for problem in error.problems:
            print_error(str(problem))
        sys.exit(2)
    except (SetupError, UnsupportedLibraryError) as error:
        print_error(str(error))
        sys.exit(2)


def printable(text: str) -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def print_error(message: str) -> None:
    print(f"error: {printable(message)}", file=sys.stderr)


def print_json(value: object) -> None:
    print(msgspec.json.format(_JSON.encode(value)).decode())


def print_rows(name: str, columns: Sequence[str], rows: Sequence[Sequence[object]], output: Format) -> None:
    if output == "json":
        print_json({name: [dict(zip(columns, row, strict=True)) for row in rows]})
    elif output == "csv":
        csv.writer(sys.stdout).writerows([columns, *([_csv_cell(value) for value in row] for row in rows)])
    elif rows:
        numbers = {i for i, value in enumerate(rows[0]) if type(value) in (int, Decimal)}
        print_table([columns, *([_plain(value) for value in row] for row in rows)], right=numbers)
    else:
        print(f"No {name} recorded.")


def print_table(rows: Iterable[Sequence[str]], *, indent: str = "", right: Iterable[int] = ()) -> None:
    """Aligned columns that are never cut or wrapped."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        pairs = enumerate(zip(row, widths, strict=True))
        padded = (cell.rjust(width) if i in right else cell.ljust(width) for i, (cell, width) in pairs)
        print((indent + "  ".join(padded)).rstrip())


def _plain(value: object) -> str:
    if isinstance(value, list | tuple):
        return " ".join(map(str, value))
    return "" if value is None else f"{value:f}" if isinstance(value, Decimal) else str(value)


def _csv_cell(value: object) -> str:
    """A spreadsheet runs a cell that starts with one of `= + - @`, and may split cells at a semicolon too."""
    text = printable(_plain(value))
    return ";".join("'" + part if part.lstrip(' "').startswith(_FORMULA) else part for part in text.split(";"))
