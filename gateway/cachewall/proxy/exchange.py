"""The context that travels along the request path."""

import secrets
import time

from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from cachewall.auth.authenticator import Caller
from cachewall.dialects.base import Dialect, ReplyBuilder
from cachewall.dialects.shapes import Json
from cachewall_wire.errors import ApiError
from cachewall_wire.reply import Reply


class Exchange:
    caller: Caller  # set by authentication; reading it sooner raises
    request: Json  # as the tenant sent it

    def __init__(self, dialect: Dialect, scope: Scope, receive: Receive, send: Send) -> None:
        self.id = secrets.token_hex(16)
        self.arrived = time.time()
        self.dialect = dialect
        self.scope = scope
        self.headers = Headers(scope=scope)
        self.receive = receive
        self.reply = Reply(send)
        self.reply.headers["x-request-id"] = self.id
        self.tenant: str | None = None
        self.model: str | None = None
        self.builder: ReplyBuilder | None = None
        self.outcome = "ok"  # or `client_gone`, or an error's code

    async def fail(self, error: ApiError) -> None:
        self.outcome = error.code
        if self.reply.started:
            await self.reply.events(self.dialect.error_event(error), last=True)
        else:
            self.reply.headers.update(error.headers)
            await self.reply.json(self.dialect.error_body(error), error.status)
