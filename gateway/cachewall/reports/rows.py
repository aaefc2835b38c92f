"""Rows of a report as JSON and as CSV. Text from users stays text, and is never an escape or a formula."""

import csv
import io
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

import msgspec

_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")  # and their full-width forms
_JSON_ENCODER = msgspec.json.Encoder(decimal_format="number")


class Table(NamedTuple):
    """Rows with named columns. `name` says in the plural what they are, and is their key in JSON."""

    name: str
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]

    def as_json(self) -> dict[str, object]:
        """Return the rows as a list of objects, under the table's name."""
        return {self.name: [dict(zip(self.columns, row, strict=True)) for row in self.rows]}

    def as_csv(self) -> str:
        """Return the rows as CSV, with a line of headings."""
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(self.columns)
        for row in self.rows:
            writer.writerow(map(_csv_cell, row))
        return text.getvalue()


def encode_json(value: object) -> bytes:
    """Encode JSON in which a `Decimal` is a number with all of its digits."""
    return _JSON_ENCODER.encode(value)


def printable(text: str) -> str:
    """Replace each control character with its Python escape, so that the terminal does not act on it."""
    if text.isprintable():
        return text
    return "".join(map(_escape, text))


def cell_text(value: object) -> str:
    """Write a value as the text of a cell."""
    if value is None:
        return ""
    if isinstance(value, list | tuple):
        return " ".join(map(str, value))
    if isinstance(value, Decimal):
        return f"{value:f}"
    return str(value)


def _escape(character: str) -> str:
    if character.isprintable():
        return character
    return repr(character).strip("'")


def _csv_cell(value: object) -> str:
    """Write a value so that a spreadsheet does not run it as a formula, even if it splits cells at semicolons."""
    parts = []
    for part in printable(cell_text(value)).split(";"):
        if part.lstrip(' "').startswith(_FORMULA_STARTS):
            part = "'" + part
        parts.append(part)
    return ";".join(parts)
