"""OpenAI embeddings."""

import msgspec

from cachewall.dialects.base import Dialect, ReplyBuilder, UpstreamSaidError, decode
from cachewall.dialects.choices import WireUsage
from cachewall.dialects.completions import PROMPTS
from cachewall.dialects.shapes import HINT, INTEGER, OPAQUE, STRING, Json
from cachewall.dialects.walk import garbled


class _Embedding(msgspec.Struct, kw_only=True, gc=False):
    index: int = 0
    embedding: list[float] | str


class _Reply(msgspec.Struct, gc=False):
    data: list[_Embedding] | None = None
    usage: WireUsage | None = None
    error: object = None


_REPLY = msgspec.json.Decoder(_Reply)


class _Builder(ReplyBuilder):
    def whole(self, body: bytes) -> object:
        reply = decode(_REPLY, body)
        if reply.error:
            raise UpstreamSaidError(body)
        if reply.data is None:
            raise garbled()
        self.usage = reply.usage.truth() if reply.usage else None
        tokens = self.envelope.shown_prompt(self.usage.prompt if self.usage else 0)
        return {
            "object": "list",
            "data": [{"object": "embedding", "index": one.index, "embedding": one.embedding} for one in reply.data],
            "model": self.envelope.model,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }


class Embeddings(Dialect):
    name = operation = work = "embeddings"
    path = "/embeddings"
    required = ("model", "input")
    builder = _Builder
    streams = False
    shapes = {"model": OPAQUE, "input": PROMPTS, "dimensions": INTEGER, "encoding_format": STRING, "user": HINT}

    def opening(self, request: Json) -> tuple[str, str]:
        return "", str(request["input"][:256])
