"""The events of a response that failed before any of it was sent."""

from cachewall.dialects.events import ResponsesEvent
from cachewall.dialects.json_values import Json
from cachewall.dialects.responses.encoder import ResponsesEncoder
from cachewall_wire.errors import ApiError


def open_and_fail(encoder: ResponsesEncoder, error: ApiError, response_id: str, created: int, model: str) -> bytes:
    """Open a response and fail it. Codex ignores a bare `error` event, and OpenAI's SDK wants the opening first."""
    response: Json = {
        "id": response_id,
        "object": "response",
        "created_at": created,
        "model": model,
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "tools": [],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
    }
    return encoder.encode([ResponsesEvent("response.created", {"response": response})]) + encoder.encode_error(error)
