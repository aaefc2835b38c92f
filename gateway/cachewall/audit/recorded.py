"""Reading recorded times, as a script or a spreadsheet has saved them."""

import csv
import io
import math
import re
from pathlib import Path

from cachewall.audit.outcome import Samples
from cachewall.config.document import read_text
from cachewall.config.problems import SetupError, quoted

_COLUMNS = ("trial", "seconds")


def read_trials(path: Path) -> list[tuple[str, float]]:
    """In the file's order. A row that cannot be read is an error, since dropping it could change the result."""
    try:
        text = read_text(path)
    except ValueError as error:
        raise SetupError(f"{path} {error}") from None
    trials = []
    for line, (trial, seconds) in _rows(path, text):
        try:
            value = float(seconds.replace(",", ".") if re.fullmatch(r"[\d.,eE+-]+", seconds) else "nan")
        except ValueError:
            value = math.nan
        if trial not in ("hit", "miss"):
            raise SetupError(f"{path}:{line}: the trial is {quoted(trial)}; expected hit or miss")
        if not 0 <= value < math.inf:
            raise SetupError(f"{path}:{line}: {quoted(seconds)} is not a number of seconds")
        trials.append((trial, value))
    if not all(by_kind(trials)):
        raise SetupError(f"{path} needs at least one hit and one miss")
    return trials


def by_kind(trials: list[tuple[str, float]]) -> Samples:
    return Samples(*([seconds for trial, seconds in trials if trial == kind] for kind in ("hit", "miss")))


def _rows(path: Path, text: str) -> list[tuple[int, list[str]]]:
    """The two columns of each row below the header, with its line."""
    for delimiter in ",;\t":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [cell.strip().lower() for cell in row]) for row in reader]
        except csv.Error as error:
            raise SetupError(f"{path}:{reader.line_num}: {error}") from None
        rows = [(line, row) for line, row in rows if any(row) and not row[0].startswith("#")]
        for at, (_, header) in enumerate(rows[:5]):  # below a title, or Excel's `sep=` line
            if all(header.count(name) == 1 for name in _COLUMNS):
                if wide := next((line for line, row in rows[at:] if any(row[len(header) :])), None):
                    raise SetupError(f"{path}:{wide}: there are more cells than columns; quote a decimal comma")
                padded = ((line, row + [""] * len(header)) for line, row in rows[at + 1 :] if row != header)
                return [(line, [row[header.index(name)] for name in _COLUMNS]) for line, row in padded]
    raise SetupError(f"{path} has no header with the columns trial and seconds")
