"""Reading recorded times from a CSV file, as a script or a spreadsheet has saved them."""

import csv
import io
import math
import re
from pathlib import Path
from typing import NamedTuple

from cachewall.audit.outcome import Samples
from cachewall.config.document import read_text
from cachewall.config.problems import SetupError, quoted

_DELIMITERS = ",;\t"
_MAX_HEADER_ROW = 5  # The header may be below a title, or Excel's `sep=` line.


class Trial(NamedTuple):
    """One recorded call."""

    kind: str  # "hit" or "miss"
    seconds: float


class _Row(NamedTuple):
    line: int
    cells: list[str]


def read_trials(path: Path) -> list[Trial]:
    """Return a file's trials in order. An unreadable row is an error, since dropping it could change the result."""
    try:
        text = read_text(path)
    except ValueError as error:
        raise SetupError(f"{path} {error}") from None
    header, rows = _read_table(path, text)
    trials = [_parse_trial(path, header, row) for row in rows]
    if not by_kind(trials).has_both:
        raise SetupError(f"{path} needs at least one hit and one miss")
    return trials


def by_kind(trials: list[Trial]) -> Samples:
    """Separate the times of hits from those of misses."""
    return Samples(
        hits=[seconds for kind, seconds in trials if kind == "hit"],
        misses=[seconds for kind, seconds in trials if kind == "miss"],
    )


def _read_table(path: Path, text: str) -> tuple[list[str], list[_Row]]:
    """Find the delimiter that gives a header, and return the header and the rows below it."""
    for delimiter in _DELIMITERS:
        rows = _read_rows(path, text, delimiter)
        for index, (_, header) in enumerate(rows[:_MAX_HEADER_ROW]):
            if header.count("trial") == 1 and header.count("seconds") == 1:
                body = [row for row in rows[index + 1 :] if row.cells != header]
                _check_widths(path, body, len(header))
                return header, body
    raise SetupError(f"{path} has no header with the columns trial and seconds")


def _read_rows(path: Path, text: str, delimiter: str) -> list[_Row]:
    """Return the rows in lower case, without empty ones and comments."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows = []
    try:
        for raw_cells in reader:
            cells = [cell.strip().lower() for cell in raw_cells]
            if any(cells) and not cells[0].startswith("#"):
                rows.append(_Row(reader.line_num, cells))
    except csv.Error as error:
        raise SetupError(f"{path}:{reader.line_num}: {error}") from None
    return rows


def _check_widths(path: Path, rows: list[_Row], column_count: int) -> None:
    for row in rows:
        extra_cells = row.cells[column_count:]
        if any(extra_cells):
            raise SetupError(f"{path}:{row.line}: there are more cells than columns; quote a decimal comma")


def _parse_trial(path: Path, header: list[str], row: _Row) -> Trial:
    cells = dict(zip(header, row.cells, strict=False))
    kind = cells.get("trial", "")
    if kind not in ("hit", "miss"):
        raise SetupError(f"{path}:{row.line}: the trial is {quoted(kind)}; expected hit or miss")
    text = cells.get("seconds", "")
    seconds = _parse_number(text)
    if seconds is None or not 0 <= seconds < math.inf:
        raise SetupError(f"{path}:{row.line}: {quoted(text)} is not a number of seconds")
    return Trial(kind, seconds)


def _parse_number(text: str) -> float | None:
    """Read a number with a decimal point or a decimal comma."""
    if not re.fullmatch(r"[\d.,eE+-]+", text):
        return None
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return None
