"""Writing to a terminal. Text from files and from users is shown as text, never as markup, escapes or formulas."""

import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from typing import Literal

import msgspec

from cachewall.config.problems import ConfigError, SetupError, UsageError
from cachewall.reports.rows import Table, cell_text, encode_json, printable
from cachewall_wire.errors import ApiError, UnsupportedLibraryError

Format = Literal["table", "json", "csv"]


@contextmanager
def usage_errors() -> Iterator[None]:
    """Turn a problem with the usage or the configuration into a message and exit status 2."""
    try:
        yield
    except ConfigError as error:
        for problem in error.problems:
            print_error(str(problem))
        sys.exit(2)
    except (SetupError, ApiError, UnsupportedLibraryError) as error:
        print_error(str(error))
        sys.exit(2)


def output_format(*, as_json: bool, as_csv: bool = False) -> Format:
    """Return the format that a command's options ask for."""
    if as_json and as_csv:
        raise UsageError("choose one of --json and --csv")
    if as_json:
        return "json"
    if as_csv:
        return "csv"
    return "table"


def print_line(text: str) -> None:
    """Print one line that may have anyone's text in it."""
    print(printable(text))


def print_note(text: str) -> None:
    """Print such a line on standard error, at once, where it does not mix with a command's result."""
    print(printable(text), file=sys.stderr, flush=True)


def print_error(message: str) -> None:
    """Print an error message on standard error."""
    print_note(f"error: {message}")


def print_json(value: object) -> None:
    """Print indented JSON. A `Decimal` becomes a number with all of its digits."""
    print(msgspec.json.format(encode_json(value)).decode())


def print_rows(name: str, columns: Sequence[str], rows: Sequence[Sequence[object]], output: Format) -> None:
    """Print rows in the chosen format. `name` says in the plural what they are, and is their key in JSON."""
    if output == "json":
        print_json(Table(name, columns, rows).as_json())
    elif output == "csv":
        sys.stdout.write(Table(name, columns, rows).as_csv())
    elif rows:
        numeric_columns = {index for index, value in enumerate(rows[0]) if type(value) in (int, Decimal)}
        text_rows = [list(map(cell_text, row)) for row in rows]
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
