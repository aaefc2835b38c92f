"""Writing to a terminal. Text from files and from users is shown as text, never as markup, escapes or formulas."""

import csv
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from typing import Literal

import msgspec

from cachewall.config.problems import ConfigError, SetupError
from cachewall_wire.errors import UnsupportedLibraryError

Format = Literal["table", "json", "csv"]

_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")  # and their full-width forms
_JSON_ENCODER = msgspec.json.Encoder(decimal_format="number")


class UsageError(SetupError):
    """The command cannot do what was asked."""


@contextmanager
def usage_errors() -> Iterator[None]:
    """Turn a problem with the usage or the configuration into a message and exit status 2."""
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
    """Replace each control character with its Python escape, so that the terminal does not act on it."""
    if text.isprintable():
        return text
    return "".join(map(_escape, text))


def print_line(text: str) -> None:
    """Print one line that may have anyone's text in it."""
    print(printable(text))


def print_error(message: str) -> None:
    """Print an error message on standard error."""
    print(f"error: {printable(message)}", file=sys.stderr)


def print_json(value: object) -> None:
    """Print indented JSON. A `Decimal` becomes a number with all of its digits."""
    print(msgspec.json.format(_JSON_ENCODER.encode(value)).decode())


def print_rows(name: str, columns: Sequence[str], rows: Sequence[Sequence[object]], output: Format) -> None:
    """Print rows in the chosen format. `name` says in the plural what they are, and is their key in JSON."""
    if output == "json":
        print_json({name: [dict(zip(columns, row, strict=True)) for row in rows]})
    elif output == "csv":
        writer = csv.writer(sys.stdout)
        writer.writerow(columns)
        for row in rows:
            writer.writerow(map(_csv_cell, row))
    elif rows:
        numeric_columns = {index for index, value in enumerate(rows[0]) if type(value) in (int, Decimal)}
        text_rows = [list(map(_cell_text, row)) for row in rows]
        print_table([columns, *text_rows], right=numeric_columns)
    else:
        print(f"No {name} recorded.")


def print_table(rows: Iterable[Sequence[str]], *, indent: str = "", right: Collection[int] = ()) -> None:
    """Print aligned columns that are never cut or wrapped. Those whose indices are in `right` align to the right."""
    safe_rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*safe_rows, strict=True)]
    for row in safe_rows:
        cells = []
        for index, cell in enumerate(row):
            if index in right:
                cells.append(cell.rjust(widths[index]))
            else:
                cells.append(cell.ljust(widths[index]))
        line = indent + "  ".join(cells)
        print(line.rstrip())


def _escape(character: str) -> str:
    if character.isprintable():
        return character
    return repr(character).strip("'")


def _cell_text(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, list | tuple):
        return " ".join(map(str, value))
    if isinstance(value, Decimal):
        return f"{value:f}"
    return str(value)


def _csv_cell(value: object) -> str:
    """Write a value so that a spreadsheet does not run it as a formula, even if it splits cells at semicolons."""
    parts = []
    for part in printable(_cell_text(value)).split(";"):
        if part.lstrip(' "').startswith(_FORMULA_STARTS):
            part = "'" + part
        parts.append(part)
    return ";".join(parts)
