from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cachewall.dialects.sse import BARE_JSON, Event, EventParser
from cachewall_wire.errors import ApiError

STREAM = (
    "\ufeffdata: é😀\u2028\r\n\r\n: comment\n\nevent: named\ndata:one\ndata:  two\nid: 7\n\n"
    "data: cr\r\rdata: mixed\r\n\ndata: unfinished"
).encode()
EVENTS = [Event(b"", "é😀\u2028".encode()), Event(b"named", b"one\n two"), Event(b"", b"cr"), Event(b"", b"mixed")]


def parse(cuts):
    parser = EventParser()
    return [event for a, b in pairwise([0, *sorted(cuts), len(STREAM)]) for event in parser.feed(STREAM[a:b])]


def test_whole_split_once_anywhere_and_a_byte_at_a_time():
    for cuts in ([], *([at] for at in range(len(STREAM))), range(len(STREAM))):
        assert parse(cuts) == EVENTS


@given(st.sets(st.integers(0, len(STREAM))))
def test_split_anyhow(cuts):
    assert parse(cuts) == EVENTS


@pytest.mark.parametrize("piece", [b"x" * 100, b"{\n", b"data: x\n", b"data\n"])
def test_an_endless_event_is_cut_off(piece, monkeypatch):
    monkeypatch.setattr("cachewall.dialects.sse.MAX_EVENT_BYTES", 1000)
    parser = EventParser()
    with pytest.raises(ApiError, match="too large"):
        for _ in range(1000):
            parser.feed(piece)


def test_an_engines_own_framings_of_an_error_and_a_last_event_with_no_blank_line():
    stream = b'error: {"a":1}\n{"b":2}\n[{\n  "c": {\n  }\n}]\nnoise\n\ndata: last\r'
    expected = [
        Event(b"error", b'{"a":1}'),
        Event(BARE_JSON, b'{"b":2}'),
        Event(BARE_JSON, b'[{\n  "c": {\n  }\n}]'),
        Event(b"", b"last"),
    ]
    for cut in range(len(stream)):
        parser = EventParser()
        assert parser.feed(stream[:cut]) + parser.feed(stream[cut:]) + parser.finish() == expected
        assert parser.pending_bytes == 0
