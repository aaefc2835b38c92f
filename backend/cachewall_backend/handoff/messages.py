"""The control messages. They go over HTTP, under the workers' common API key."""

from typing import Annotated

from msgspec import Meta, Struct

from cachewall_backend.engine.engine import Engine
from cachewall_backend.engine.transfer import Manifest
from cachewall_backend.memory.layout import PAGE_TOKENS

PROTOCOL = 1
PIECE_BYTES = 16 * 1024 * 1024
PING_EVERY_S = 1.0

Name = Annotated[str, Meta(max_length=1024)]


class Join(Struct):
    layout: dict[str, str]


class Welcome(Struct):
    pair: str
    host: str
    port: int
    max_model_len: Annotated[int, Meta(ge=2)]


class Ping(Struct):
    pair: Name


class Order(Struct):
    pair: Name
    transfer: Name
    tokens: Annotated[list[Annotated[int, Meta(ge=0)]], Meta(min_length=1)]
    partition: Annotated[bytes, Meta(min_length=32, max_length=32)]
    lasting: bool
    owner: Name


class Prefilled(Struct):
    """The order's reply. It then stays open, and the prompt's pages are kept until it closes."""

    cached_tokens: Annotated[int, Meta(ge=0)]


class Pull(Struct):
    pair: Name
    transfer: Name
    start: int
    end: int


class Sending(Struct):
    """The piece is on its way through the pair's channel."""

    manifest: Manifest
    checksum_key: Annotated[bytes, Meta(min_length=16, max_length=16)]


class Erase(Struct, forbid_unknown_fields=True):
    cache_owner: Name


def layout_of(engine: Engine) -> dict[str, str]:
    """What two workers must agree on."""
    model = engine.model
    agreed = {"protocol": PROTOCOL, "device": model.device.type, "dtype": model.dtype, "page size": PAGE_TOKENS}
    agreed |= {"model's shape": model.config.kv, "model": engine.fingerprint}
    return {name: str(value) for name, value in agreed.items()}


def piece_tokens(engine: Engine) -> int:
    kv = engine.model.config.kv
    return max(1, PIECE_BYTES // (kv.layers * kv.width * engine.model.dtype.itemsize))
