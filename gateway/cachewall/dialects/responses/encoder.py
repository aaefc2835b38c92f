"""Encoding the events of a Responses stream, and numbering them."""

from cachewall.dialects.events import ReplyEvent, ResponsesEvent
from cachewall.dialects.json_values import Json
from cachewall.dialects.replies import ErrorEncoder, ReplyEncoder
from cachewall.dialects.responses.fields import ECHOED_KEYS
from cachewall.dialects.sse import named_event
from cachewall_wire.errors import ApiError, openai_error
from cachewall_wire.large_json.footprint import footprint_of

_LARGE_ECHO_BYTES = 1024 * 1024  # in memory, of the request's settings that a response repeats


class ResponsesEncoder(ReplyEncoder):
    """Encodes a Responses stream, and leaves out the events numbered up to `starting_after`.

    The sequence numbers are the gateway's own, since a gap in the upstream's would show that something was left out.
    """

    def __init__(self, error_event: ErrorEncoder, request: Json, starting_after: int = -1) -> None:
        super().__init__(error_event)
        echoed = [request[key] for key in ECHOED_KEYS if key in request]
        self.is_slow = footprint_of(echoed, _LARGE_ECHO_BYTES).memory_bytes > _LARGE_ECHO_BYTES
        self._starting_after = starting_after
        self._next_number = 0
        self._latest_response: Json | None = None

    def encode_error(self, error: ApiError) -> bytes:
        """Return both `response.failed`, which agents look for, and `error`, which the SDKs look for."""
        failed_event = b""
        if self._latest_response:
            failed_response: Json = self._latest_response | {
                "status": "failed",
                "output": [],
                "usage": None,
                "error": {"code": error.shown_code or error.code, "message": error.message, **error.details},
            }
            failed_event = self._encode_event(ResponsesEvent("response.failed", {"response": failed_response}))
        return failed_event + numbered_error_event(error, self._next_number)

    def _encode_event(self, reply_event: ReplyEvent) -> bytes:
        if not isinstance(reply_event, ResponsesEvent):
            return super()._encode_event(reply_event)
        self._latest_response = reply_event.fields.get("response", self._latest_response)
        number = self._next_number
        self._next_number += 1
        if number <= self._starting_after:
            return b""
        return named_event({"type": reply_event.type, "sequence_number": number, **reply_event.fields})


def numbered_error_event(error: ApiError, sequence_number: int) -> bytes:
    """Encode an `error` event, with the error's fields both at its top level and under `error`."""
    flat_fields = {"code": error.shown_code or error.code, "message": error.message, "param": error.param}
    return named_event({"type": "error", "sequence_number": sequence_number, **flat_fields, **openai_error(error)})
