"""The control messages between split workers. They go over HTTP, under the workers' common API key."""

from typing import Annotated

from msgspec import Meta, Struct

from cachewall_backend.engine.engine import Engine
from cachewall_backend.engine.transfer import PIECE_BYTES, Manifest
from cachewall_backend.memory.layout import PAGE_TOKENS, PublicPages
from cachewall_wire.errors import ApiError

PROTOCOL = 3
PING_EVERY_S = 1.0

Name = Annotated[str, Meta(max_length=1024)]


class JoinRequest(Struct):
    """A decode worker asks to form a pair with a prefill worker."""

    layout: dict[str, str]  # from `kv_layout`


class JoinReply(Struct):
    """The prefill worker names the new pair, and says where its channel listens."""

    pair: str
    host: str
    port: int
    max_model_len: Annotated[int, Meta(ge=2)]


class Ping(Struct):
    """The decode worker's heartbeat, which the prefill worker echoes."""

    pair: Name


class PrefillRequest(Struct):
    """The decode worker asks for a prompt to be computed."""

    pair: Name
    transfer: Name
    tokens: Annotated[list[Annotated[int, Meta(ge=0)]], Meta(min_length=1)]
    partition: Annotated[bytes, Meta(min_length=32, max_length=32)]
    lasting: bool  # whether the partition is cacheable
    owner: Name
    public: PublicPages = PublicPages()


class PrefillReply(Struct):
    """The prompt is computed. The response then stays open, and the prompt's pages are kept until it closes."""

    cached_tokens: Annotated[int, Meta(ge=0)]


class PullRequest(Struct):
    """The decode worker asks for the pages that hold positions `start` to `end` of a computed prompt."""

    pair: Name
    transfer: Name
    start: int
    end: int


class PullReply(Struct):
    """The piece is on its way through the pair's channel."""

    manifest: Manifest
    checksum_key: Annotated[bytes, Meta(min_length=16, max_length=16)]


class EraseRequest(Struct, forbid_unknown_fields=True):
    """An operator, or a decode worker on its behalf, asks for an owner's pages to be zeroed."""

    cache_owner: Name


def kv_layout(engine: Engine) -> dict[str, str]:
    """Describe all that two workers must agree on to exchange KV."""
    model = engine.model
    return {
        "protocol": str(PROTOCOL),
        "device": model.device.type,
        "dtype": str(model.dtype),
        "page size": str(PAGE_TOKENS),
        "model's shape": str(model.config.kv),
        "model": engine.fingerprint,
    }


def piece_tokens(engine: Engine) -> int:
    """Return the most tokens whose KV goes in one piece. They fill whole pages."""
    page_bytes = engine.model.config.kv.page_values * engine.model.dtype.itemsize
    return max(1, PIECE_BYTES // page_bytes) * PAGE_TOKENS


def ownership_violation() -> ApiError:
    """Return the error for a piece whose pages failed the ownership check, on either worker."""
    return ApiError("kv_ownership_violation", "A page's stamp disagrees with the block table.")
