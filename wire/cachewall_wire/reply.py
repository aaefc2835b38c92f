"""Writing one reply, whole or as server-sent events."""

from collections.abc import Mapping

import msgspec
from starlette.types import Send

DONE = b"data: [DONE]\n\n"

_EVENTS = {"content-type": "text/event-stream; charset=utf-8", "x-accel-buffering": "no"}
_ALWAYS = {"cache-control": "no-store", "x-content-type-options": "nosniff"}


def event(value: object) -> bytes:
    return b"data: " + msgspec.json.encode(value) + b"\n\n"


class Reply:
    """The status line goes out with the first bytes, so that until then an error can still have its own."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.headers: dict[str, str] = {}
        self.status: int | None = None
        self.writes = 0

    @property
    def started(self) -> bool:
        return self.status is not None

    def set_or_clear(self, header: str, value: str) -> None:
        if value:
            self.headers[header] = value
        else:
            self.headers.pop(header, None)

    async def json(self, value: object, status: int = 200) -> None:
        await self.whole(msgspec.json.encode(value), "application/json", status)

    async def whole(self, body: bytes, content_type: str, status: int = 200) -> None:
        await self._start(status, {"content-type": content_type, "content-length": str(len(body))})
        await self._send({"type": "http.response.body", "body": body})

    async def events(self, data: bytes, *, last: bool = False) -> None:
        self.writes += 1
        if not self.started:
            await self._start(200, _EVENTS)
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})

    async def _start(self, status: int, headers: Mapping[str, str]) -> None:
        self.status = status
        pairs = [(k.encode(), v.encode()) for k, v in {**_ALWAYS, **headers, **self.headers}.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": pairs})
