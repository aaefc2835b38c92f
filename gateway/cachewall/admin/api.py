"""What the parts of the admin API have in common."""

from collections.abc import Awaitable, Callable
from functools import partial

from starlette.requests import Request
from starlette.responses import Response

from cachewall.config.json_document import WHOLE_BODY
from cachewall.config.problems import ConfigError, UsageError
from cachewall.reports.rows import encode_json
from cachewall.state.state import State
from cachewall.state.store import StoreError
from cachewall_wire.body import read_body
from cachewall_wire.disconnect import ClientGoneError
from cachewall_wire.errors import ApiError, invalid

Handler = Callable[[Request], Awaitable[Response]]
Handlers = dict[str, dict[str, Handler]]  # by path and method

ACTOR_HEADER = "x-cachewall-actor"
PRIVATE_HEADERS = {"cache-control": "no-store", "x-content-type-options": "nosniff"}

_MAX_ACTOR_CHARACTERS = 128
_MAX_BODY_BYTES = 256 * 1024


def with_api_errors(state: State, handlers: Handlers) -> Handlers:
    """Wrap handlers so that each raises only `ApiError`."""
    return {
        path: {method: partial(_run, state, handler) for method, handler in by_method.items()}
        for path, by_method in handlers.items()
    }


def json_response(value: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """Return JSON that no cache may keep."""
    return Response(encode_json(value), status, PRIVATE_HEADERS | (headers or {}), "application/json")


async def body_of(request: Request) -> bytes:
    """Read a request's body, within the API's limit on size."""
    return bytes(await read_body(request.scope, request.receive, _MAX_BODY_BYTES))


def author_of(request: Request) -> str:
    """Name the author of a change: the address that it came from, and whomever the caller says that it acts for."""
    who = "console" if request.state.session else "api"
    if request.client:
        who += f" at {request.client.host}"
    actor = request.headers.get(ACTOR_HEADER, "").encode("latin-1").decode(errors="replace")
    if actor:
        return f"{actor[:_MAX_ACTOR_CHARACTERS]} ({who})"
    return who


def require_admin(request: Request) -> None:
    """Raise a 403 unless the caller has the admin token, or a session that was started with it."""
    if request.state.role != "admin":
        raise ApiError("forbidden", "The read-only token cannot do this.")


async def _run(state: State, handler: Handler, request: Request) -> Response:
    try:
        if not state.ready:
            raise StoreError("it has not been read yet")
        return await handler(request)
    except ConfigError as error:
        place = error.problems[0].file
        raise invalid("; ".join(map(str, error.problems)), None if place == WHOLE_BODY else place) from None
    except UsageError as error:
        raise invalid(str(error)) from None
    except StoreError as error:
        raise ApiError("store_unavailable", str(error), status=503, headers={"retry-after": "1"}) from None
    except ClientGoneError:
        raise invalid("The body did not arrive.") from None
