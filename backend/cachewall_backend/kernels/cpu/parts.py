"""Which of a step's rows fall to one part of an operation."""

from cachewall_backend.kernels.cpu.layout import STEP
from cachewall_backend.kernels.cpu.native import Record, inlined, records_at


@inlined
def rows_of_part(step_at: int, part: int, parts: int) -> range:
    """Return a part's even share of the step's rows."""
    rows = records_at(step_at, 1, STEP)[0].rows
    return range(rows * part // parts, rows * (part + 1) // parts)


@inlined
def rows_in_span(rows: range, span: Record) -> range:
    """Return those of the rows that belong to a span."""
    end_row = span.first_row + span.end - span.start
    return range(max(rows.start, span.first_row), min(rows.stop, end_row))
