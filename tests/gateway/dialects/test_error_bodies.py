"""Reading an error's body: the status that it stands for, and whether it is an error at all."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cachewall.calls.additions import refused_additions
from cachewall.calls.error_details import ErrorScrubber
from cachewall.dialects.error_bodies import error_text, raise_if_error
from cachewall.dialects.upstream_errors import RawUpstreamError
from tests.support.rebuilding import build
from tests.support.requests import plain
from tests.support.standin import chunk, completion

KEYS = "error errors message msg detail details code status type loc metadata raw innererror choices response".split()  # noqa: SIM905
BODIES = st.recursive(
    st.none() | st.booleans() | st.integers(0, 999) | st.sampled_from(["", "400", "error", "{}", "x"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner) | inner.map(json.dumps),
    max_leaves=12,
)


@pytest.mark.parametrize(
    ("error", "status"),
    [
        ({"code": 400, "type": "server_error"}, 400),
        ({"code": "429"}, 429),
        ({"status": 404}, 404),
        ({"status_code": "503"}, 503),
        ({"code": 1210, "type": "invalid_request_error"}, 400),
        ({"type": "BadRequestError"}, 400),
        ({"type": "exceed_context_size_error"}, 400),
        ({"code": "invalid_prompt"}, 400),
        ({"code": "image_too_small"}, 400),
        ({"status": "INVALID_ARGUMENT"}, 400),
        ({"status": "RESOURCE_EXHAUSTED"}, 429),
        ({"error_type": "validation"}, 400),
        ({"type": "request_too_large"}, 413),
        ({"type": "overloaded_error"}, 529),
        ({"code": "invalid_api_key", "type": "invalid_request_error"}, 401),
        ({"code": "server_error", "type": "invalid_request_error"}, 500),
        ({"code": 200, "type": "novel"}, None),
    ],
    ids=str,
)
def test_the_status_that_an_error_stands_for(error, status):
    error = error | {"message": "No."}
    for body in (error, {"error": error}, {"type": "response.failed", "response": {"error": error}}):
        text = error_text(json.dumps(body).encode())
        assert (text.status, text.message) == (status, "No.")


@pytest.mark.parametrize(
    "reply",
    [
        chunk("error", error=None),
        completion('{"error": {"code": 400, "message": "x"}}'),
        {"type": "content_block_start", "index": 0, "content_block": {"input": {"error": {"code": 400}}}},
        {"type": "ping", "message": "still here"},
        {"status": "failed", "error": {"code": "server_error"}, "output": []},
    ],
)
def test_a_reply_that_speaks_of_an_error_is_not_one(reply):
    raise_if_error(json.dumps(reply).encode())
    with pytest.raises(RawUpstreamError):
        raise_if_error(json.dumps({"error": reply}).encode())


def test_json_that_a_message_quotes_gives_a_status_but_never_a_rate_limit():
    for code, status in ((400, 400), (429, None)):
        assert error_text(json.dumps({"error": f'Bad role {{"code": {code}}}'}).encode()).status == status


@given(BODIES)
def test_any_body_is_read_and_cleared(value):
    body, call = json.dumps(value).encode(), build("chat", plain("chat"))
    with suppress(RawUpstreamError):
        raise_if_error(body)
    text = error_text(body)
    assert text.status is None or 400 <= text.status < 600
    assert not refused_additions(text, 400, frozenset(["stream"]))
    assert len(json.dumps(ErrorScrubber(call, call.new_scanner()).details(text.members))) < 12_000
