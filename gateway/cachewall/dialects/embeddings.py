"""OpenAI's embeddings: what a request may hold, and how its reply is rebuilt."""

import msgspec

from cachewall.dialects.base import Dialect, Opening
from cachewall.dialects.choices.structs import UpstreamUsage
from cachewall.dialects.completions import OPENING_LENGTH, PROMPTS
from cachewall.dialects.decoding import decode
from cachewall.dialects.events import WholeReply
from cachewall.dialects.extensions import PROVIDER
from cachewall.dialects.json_values import Json
from cachewall.dialects.rebuilders import BOOLEAN, HINT, INTEGER, OPAQUE, STRING, fields_of
from cachewall.dialects.replies import ReplyBuilder
from cachewall.dialects.upstream_errors import RawUpstreamError, malformed_reply


class _Embedding(msgspec.Struct, kw_only=True, gc=False):
    index: int = 0
    embedding: list[int | float] | str  # or base64


class _UpstreamReply(msgspec.Struct, gc=False):
    data: list[_Embedding] | None = None
    usage: UpstreamUsage | None = None
    error: object = None


_DECODER = msgspec.json.Decoder(_UpstreamReply)


class EmbeddingsBuilder(ReplyBuilder):
    """Rebuilds a list of embeddings. It never shows cached tokens."""

    def whole(self, body: bytes) -> WholeReply:
        reply = decode(_DECODER, body)
        if reply.error:
            raise RawUpstreamError(body)
        if reply.data is None:
            raise malformed_reply()
        reported_tokens = 0
        if reply.usage:
            # Nothing is generated, so whatever the total adds is input, such as images.
            total_tokens = reply.usage.total_tokens or 0
            counts = reply.usage.true_counts(self.context)
            uncounted_tokens = max(0, total_tokens - counts.prompt)
            self.usage = counts._replace(uncached=counts.uncached + uncounted_tokens, output=0)
            reported_tokens = self.usage.prompt
        shown_tokens = self.context.shown_prompt_tokens(reported_tokens)
        embeddings = [{"object": "embedding", "index": item.index, "embedding": item.embedding} for item in reply.data]
        usage = {"prompt_tokens": shown_tokens, "total_tokens": shown_tokens}
        return WholeReply({"object": "list", "data": embeddings, "model": self.context.model, "usage": usage})


class Embeddings(Dialect):
    """The dialect of `/v1/embeddings`."""

    name = "embeddings"
    operation = "embeddings"
    work = "embeddings"
    path = "/embeddings"
    required = ("model", "input")
    builder = EmbeddingsBuilder
    streams = False
    optional = binding = frozenset(["lora_path"])
    request_fields = {
        "model": OPAQUE,
        "input": PROMPTS,
        "user": HINT,
        "provider": PROVIDER,
        "lora_path": STRING,
        # Each of these changes the vectors or their encoding, so every kind is sent it.
        **fields_of(INTEGER, "dimensions output_dimension embd_normalize"),
        **fields_of(STRING, "encoding_format embedding_type embed_dtype output_dtype endianness"),
        **fields_of(STRING, "input_type task task_type prompt_name"),
        **fields_of(BOOLEAN, "normalize normalized use_activation add_special_tokens late_chunking"),
    }

    def opening(self, request: Json) -> Opening:
        return Opening(system_text="", first_turn=str(request["input"][:OPENING_LENGTH]))
