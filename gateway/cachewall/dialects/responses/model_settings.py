"""The settings of the Responses API that a request gives at its top level, and may change in an item."""

from cachewall.dialects.rebuilders import BOOLEAN, FREE_OBJECT, TEXT, WORD, object_of, tagged_union, tree_of

_OUTPUT_FORMAT = tagged_union(
    {
        "text json_object": {},
        "json_schema": {"name": TEXT, "description": TEXT, "schema": FREE_OBJECT, "strict": BOOLEAN},
    }
)
TEXT_SETTINGS = object_of({"format": _OUTPUT_FORMAT, "verbosity": WORD})
REASONING_SETTINGS = tree_of(
    "summary generate_summary context mode experimental persistent deadline enabled exclude max_tokens", effort=WORD
)
