"""The schema of cachewall.yaml. A field's name is its YAML key, and `reader` says how each type is read."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

from cachewall.config.clouds import AwsIdentity, GoogleIdentity, Region, region_in
from cachewall.config.declared_text import DeclaredText, DeclaredTools
from cachewall.config.network import DIRECT, NetworkSettings, ServerTls
from cachewall.config.policy import Profile, ReplicaConfig
from cachewall.config.problems import quoted, suggest
from cachewall.config.values import (
    FORMAT_VERSION,
    Address,
    ListenAddress,
    NonNegativeInt,
    PositiveInt,
    Price,
    Seconds,
    Secret,
    StateLocation,
    UrlWithQuery,
    Version,
    integer_parser,
)
from cachewall.providers.kinds import KINDS
from cachewall.providers.unsafe_fields import why_unsafe
from cachewall_wire.body import MAX_BODY_BYTES

LEAST_DEFAULT_MEMORY_BYTES = 2**30

DialectName = Literal[
    "chat",
    "completions",
    "embeddings",
    "responses",
    "messages",
    "moderations",
    "rerank",
    "transcriptions",
    "speech",
    "images",
]

_FREE = Decimal(0)
_NOT_GIVEN = Decimal(0)  # It is told from a price of 0 by its identity.
_JWT_ALGORITHMS = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA")


def _parse_kind(text: str) -> str:
    if text.lower() not in KINDS:
        raise ValueError(f"{quoted(text)} is not a kind of upstream; {suggest(text, KINDS)}")
    return text.lower()


def _parse_extra_field(text: str) -> str:
    """Check the name of a request field that the operator wants forwarded. One that could open a wall is refused."""
    if not text.replace("-", "_").isidentifier():
        raise ValueError(f"{quoted(text)} is not the name of one top-level field")
    if reason := why_unsafe(text):
        raise ValueError(f"{text!r} cannot be forwarded: it {reason}")
    return text


def _parse_type_name(text: str) -> str:
    """Check the name of a type of item, block, event or tool that the operator vouches for."""
    if not re.fullmatch(r"[A-Za-z][\w.:/-]{0,127}", text, re.ASCII):
        raise ValueError(f"{quoted(text)} is not the name of one type, such as advisor_20260301")
    if text.endswith("_embeds"):
        raise ValueError(f"{text!r} cannot be forwarded: an engine reads it as tensors, in place of the prompt")
    return text


def _parse_api_version(text: str) -> str:
    if not re.fullmatch(r"\d{4}-\d\d-\d\d(-preview)?", text):
        raise ValueError(f"{quoted(text)} is not a version such as 2024-10-21; leave it out for Azure's v1 API")
    return text


def _parse_beta(text: str) -> str:
    if not re.fullmatch(r"[\w.*-]{1,128}", text, re.ASCII):
        raise ValueError(f"{quoted(text)} is not the name of one beta, such as context-1m-2025-08-07 or context-*")
    return text


def _parse_algorithm(text: str) -> str:
    for algorithm in _JWT_ALGORITHMS:
        if algorithm.lower() == text.lower():
            return algorithm
    raise ValueError(f"{quoted(text)} is not a public-key algorithm; expected one of {', '.join(_JWT_ALGORITHMS)}")


@dataclass(frozen=True)
class Timeouts:
    """How long the gateway waits for an upstream."""

    connect_seconds: Seconds = 5
    first_byte_seconds: Seconds = 600
    idle_seconds: Seconds = 120
    total_seconds: Seconds = 3600
    queue_seconds: Seconds = 30


@dataclass(frozen=True)
class Upstream(NetworkSettings):
    """A provider's account, or a pool of servers of one kind."""

    kind: Annotated[str, _parse_kind]
    urls: tuple[ReplicaConfig, ...]
    discover: Literal["none", "dns"] = "none"
    api_key: Secret | None = None
    entra: bool = False  # whether to sign in to Azure with Microsoft Entra instead of a key
    api_version: Annotated[str, _parse_api_version] | None = None
    aws: AwsIdentity | None = None  # how to sign in to Bedrock instead of with a key
    region: Region | None = None  # that a request to Bedrock is signed for, if its URL does not say
    google: GoogleIdentity | None = None  # how to sign in to Vertex AI instead of with a key
    betas: tuple[Annotated[str, _parse_beta], ...] | None = None  # Anthropic's, in place of the list of its kind
    allow_fields: tuple[Annotated[str, _parse_extra_field], ...] = ()
    allow_types: tuple[Annotated[str, _parse_type_name], ...] = ()
    remote_media: bool | None = None
    probe_tokens_per_day: NonNegativeInt | None = None
    timeouts: Timeouts = Timeouts()
    retries: Annotated[int, integer_parser(0, 10)] = 2
    concurrency: PositiveInt | None = None  # of one gateway, on the operator's account

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.urls:
            raise ValueError("urls needs at least one URL")
        if self.kind != "azure" and (self.entra or self.api_version):
            raise ValueError("entra and api_version are for the kind azure")
        if self.kind != "bedrock" and (self.aws or self.region):
            raise ValueError("aws and region are for the kind bedrock")
        if self.kind != "vertex" and self.google:
            raise ValueError("google is for the kind vertex")
        for name in ("entra", "aws", "google"):
            if getattr(self, name) and self.api_key:
                raise ValueError(f"give api_key or {name}, not both")
        if self.aws and not self.region and not all(region_in(replica.url) for replica in self.urls):
            raise ValueError("aws needs region, since a URL does not name one")
        if self.discover == "dns" and self.proxy not in (None, DIRECT):
            raise ValueError("`discover: dns` connects to each address itself, so it cannot have a proxy")
        if not any(replica.weight for replica in self.urls):
            raise ValueError("urls needs at least one with a weight above 0")


@dataclass(frozen=True)
class Prices:
    """A model's prices for a million tokens of each type, and for what it does not count in tokens."""

    input: Price = _NOT_GIVEN
    output: Price = _FREE
    cache_read: Price | None = None
    cache_write: Price | None = None
    cache_write_long: Price | None = None
    per_audio_minute: Price | None = None
    per_million_characters: Price | None = None
    per_image: Price | None = None
    per_thousand_documents: Price | None = None
    batch_percent: Annotated[int, integer_parser(1, 100)] = 50  # of these prices, which a line of a batch costs

    def __post_init__(self) -> None:
        others = (self.per_audio_minute, self.per_million_characters, self.per_image, self.per_thousand_documents)
        if self.input is _NOT_GIVEN and all(price is None for price in others):
            raise ValueError("'input' is required")

    def unit_nanos(self, audio_seconds: int, characters: int, images: int, documents: int) -> int:
        """Return what these cost, in billionths of the currency."""
        cost = (
            (self.per_audio_minute or _FREE) * audio_seconds / 60
            + (self.per_million_characters or _FREE) * characters / 10**6
            + (self.per_image or _FREE) * images
            + (self.per_thousand_documents or _FREE) * documents / 1000
        )
        return round(cost * 10**9)

    def cost_of_missing(self, tokens: int) -> Decimal:
        """Return how much more so many tokens cost as misses than as hits. With no price for a hit, one is free."""
        miss_price = self.input if self.cache_write is None else self.cache_write
        return round(tokens * (miss_price - (self.cache_read or 0)) / 10**6, 6)

    def uncached_nanos(self, prompt_tokens: int, output_tokens: int) -> int:
        """Return what tokens cost with no cache, in billionths of the currency."""
        return round((prompt_tokens * self.input + output_tokens * self.output) * 1000)


@dataclass(frozen=True)
class Deadline:
    """A hold deadline that the operator gives for one size of prompt."""

    tokens: PositiveInt
    seconds: Seconds


@dataclass(frozen=True)
class PublicPrefixSettings:
    """The start of a prompt that the operator declares to be no secret, so that tenants may share its cache."""

    system: DeclaredText
    tools: DeclaredTools | None = None


@dataclass(frozen=True)
class Model:
    """A model that tenants can ask for, and the upstream that serves it."""

    upstream: str
    name: str | None = None  # what the upstream calls it, if that differs
    dialects: tuple[DialectName, ...] | None = None
    context_tokens: PositiveInt | None = None
    max_output_tokens: PositiveInt | None = None
    fallbacks: tuple[str, ...] = ()
    prices: Prices | None = None
    tokenizer: Path | None = None
    deadlines: tuple[Deadline, ...] = ()
    public_prefixes: Mapping[str, PublicPrefixSettings] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.dialects == ():
            raise ValueError("dialects needs at least one dialect; leave it out for all that the upstream's kind has")
        sizes = {deadline.tokens for deadline in self.deadlines}
        if len(sizes) < len(self.deadlines):
            raise ValueError("deadlines has one size twice")


@dataclass(frozen=True)
class Issuer(NetworkSettings):
    """An identity provider whose JWTs are accepted, and the tenants that they may name."""

    issuer: str
    audience: tuple[str, ...]
    tenants: tuple[str, ...]  # names or shell patterns
    tenant_claim: tuple[str, ...] = ("tenant",)  # the keys that lead to it, for a nested claim
    jwks_url: UrlWithQuery | None = None
    algorithms: tuple[Annotated[str, _parse_algorithm], ...] = _JWT_ALGORITHMS
    leeway_seconds: Annotated[int, integer_parser(0, 600)] = 30
    default_profile: str | None = None  # for the tenants that it names and that have no policy

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.audience and self.tenants and self.tenant_claim and self.algorithms):
            raise ValueError("audience, tenants, tenant_claim and algorithms cannot be empty")
        if self.jwks_url is None and not self.issuer.startswith(("https://", "http://")):
            raise ValueError("an issuer that is not a URL needs jwks_url")


@dataclass(frozen=True)
class Admin:
    """The admin port, which serves the console, the metrics and the API for tenants."""

    token: Secret
    listen: ListenAddress = Address("127.0.0.1", 8081)  # noqa: RUF009 (immutable)
    read_token: Secret | None = None  # It shows everything, and changes nothing.

    def __post_init__(self) -> None:
        if self.read_token == self.token:
            raise ValueError("read_token is the same as token, so it could change things")


@dataclass(frozen=True)
class Webhook(NetworkSettings):
    """Where incidents and budget events are sent, and the secret that signs them."""

    url: UrlWithQuery = field(repr=False)
    secret: Secret


@dataclass(frozen=True)
class HoldSettings:
    """The memory that held replies may take."""

    request_bytes: PositiveInt = 32 * 2**20
    total_bytes: PositiveInt = 512 * 2**20
    tenant_percent: Annotated[int, integer_parser(1, 100)] = 25


@dataclass(frozen=True)
class MemorySettings:
    """The memory that all requests and replies in one process may take."""

    total_bytes: Annotated[int, integer_parser(64 * 2**20, 2**44)] | None = None  # see `Settings.memory_total_bytes`
    tenant_percent: Annotated[int, integer_parser(1, 100)] = 50  # of what the other tenants have left


@dataclass(frozen=True)
class ScratchSettings:
    """The disk that uploads and the results of batches pass through, encrypted, in one process."""

    folder: Path | None = None  # None is the system's folder for temporary files
    total_bytes: Annotated[int, integer_parser(2**20, 2**44)] = 4 * 2**30


@dataclass(frozen=True)
class LedgerSettings:
    """Where usage waits while the store is down, and how many request records the store keeps."""

    spool: Path
    keep_requests_days: Annotated[int, integer_parser(0, 3650)] = 7
    keep_requests: NonNegativeInt = 500_000


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The whole of cachewall.yaml. The paths that have no default here get one beside the file, in `load`."""

    version: Version = FORMAT_VERSION
    listen: ListenAddress = Address("127.0.0.1", 8080)  # noqa: RUF009 (immutable)
    tls: ServerTls | None = None  # of the tenants' port and the admin port
    secret: Secret
    previous_secrets: tuple[Secret, ...] = ()  # Ids and canaries that were made with these still verify.
    policies: Path
    state: StateLocation
    ledger: LedgerSettings
    admin: Admin | None = None
    webhook: Webhook | None = None
    hold: HoldSettings = HoldSettings()
    memory: MemorySettings = MemorySettings()
    scratch: ScratchSettings = ScratchSettings()
    max_body_bytes: PositiveInt = MAX_BODY_BYTES
    drain_seconds: NonNegativeInt = 300
    heartbeat_seconds: Seconds = 15
    upstreams: Mapping[str, Upstream]
    models: Mapping[str, Model]
    issuers: tuple[Issuer, ...] = ()
    profiles: Mapping[str, Profile] = field(default_factory=dict)

    @property
    def memory_total_bytes(self) -> int:
        """The budget for requests and replies. Unless it is given, it has room for the other limits on size."""
        if self.memory.total_bytes:
            return self.memory.total_bytes
        largest_bytes = max(self.max_body_bytes, self.hold.request_bytes)
        return max(LEAST_DEFAULT_MEMORY_BYTES, 32 * largest_bytes)
