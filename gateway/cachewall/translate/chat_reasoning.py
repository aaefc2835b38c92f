"""The reasoning in a chat message, which providers spread over several fields and demand back."""

from cachewall.dialects.json_values import Json
from cachewall_wire.long_job import checkpoint

TEXT_FIELDS = ("reasoning_content", "reasoning", "reasoning_text")
LIST_FIELDS = ("reasoning_details", "thinking_blocks")
OTHER_FIELDS = ("reasoning_opaque", "extra_content", "provider_specific_fields")
FIELDS = (*TEXT_FIELDS, *LIST_FIELDS, *OTHER_FIELDS)

_STREAMED_KEYS = ("text", "summary", "thinking")  # of an entry in one of the lists


def join(pieces: list[Json]) -> Json:
    """Return the fields that some deltas, or some states joined before, add up to."""
    values_by_field: dict[str, list[object]] = {}
    for piece in pieces:
        checkpoint()
        for field in FIELDS:
            if piece.get(field):
                values_by_field.setdefault(field, []).append(piece[field])

    joined: Json = {}
    for field, values in values_by_field.items():
        if field in TEXT_FIELDS:
            joined[field] = "".join(map(str, values))
        elif field in LIST_FIELDS:
            joined[field] = _join_entries([entry for value in values if isinstance(value, list) for entry in value])
        else:
            joined[field] = values[-1]
    return joined


def _join_entries(entries: list[Json]) -> list[Json]:
    """Join each run of entries that are pieces of one. A signature or encrypted data ends its entry."""
    runs: list[list[Json]] = []
    for entry in entries:
        checkpoint()
        if runs and _continues(runs[-1][-1], entry):
            runs[-1].append(entry)
        else:
            runs.append([entry])

    joined_entries = []
    for run in runs:
        joined = {key: value for entry in run for key, value in entry.items() if value is not None}
        for key in _STREAMED_KEYS:
            if key in joined:
                joined[key] = "".join(entry.get(key) or "" for entry in run)
        joined_entries.append(joined)
    return joined_entries


def _continues(earlier: Json, entry: Json) -> bool:
    has_ended = earlier.get("signature") or earlier.get("data")
    return not has_ended and all(earlier.get(key) == entry.get(key) for key in ("type", "index"))
