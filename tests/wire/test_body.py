import json

import pytest

from cachewall_wire.body import VALUE_LIMITS, parse_object
from cachewall_wire.errors import ApiError


def nested(depth):
    return b'{"a":' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"


def test_128_levels_are_read_and_one_more_is_not():
    assert parse_object(nested(128)) == json.loads(nested(128))
    for depth in (129, 200_000):
        with pytest.raises(ApiError, match="nested more than 128"):
            parse_object(nested(depth))


def test_brackets_in_text_and_wide_arrays_are_not_depth():
    value = {"text": "[{" * 500, "wide": [[1]] * 500}
    assert parse_object(json.dumps(value).encode()) == value


def test_a_surrogate_pair_is_text_and_a_lone_one_is_named():
    assert parse_object(rb'{"a": "\ud83d\ude00"}') == {"a": "😀"}
    for lone in (rb"\ud83d", rb"\ude00", rb"\ud83d x"):
        with pytest.raises(ApiError, match="lone surrogate"):
            parse_object(b'{"a": "' + lone + b'"}')


def test_key_order_large_integers_and_a_bom_survive():
    value = parse_object(b'\xef\xbb\xbf{"z": 123456789012345678901234567890, "a": 1}')
    assert list(value.items()) == [("z", 123456789012345678901234567890), ("a", 1)]


@pytest.mark.parametrize("shift", range(4))
def test_only_what_is_outside_strings_counts_towards_the_bound_on_values(shift):
    def body(lists):
        return json.dumps({"x" * shift: '[,\\"{' * 300_000, "lists": [[]] * lists}).encode()

    assert len(parse_object(body(VALUE_LIMITS.containers - 2))["lists"]) == VALUE_LIMITS.containers - 2
    with pytest.raises(ApiError, match="250,000 objects and arrays"):
        parse_object(body(VALUE_LIMITS.containers - 1))
