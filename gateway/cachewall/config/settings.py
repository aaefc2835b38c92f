"""The schema of cachewall.yaml."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

from cachewall.config.policy import Profile, ReplicaConfig
from cachewall.config.problems import quoted, suggest
from cachewall.config.values import (
    FORMAT_VERSION,
    Address,
    Count,
    Listen,
    PageUrl,
    Positive,
    Price,
    Seconds,
    Secret,
    StateLocation,
    Version,
    whole,
)
from cachewall.upstreams.kinds import KINDS, UNSAFE_FIELDS
from cachewall_wire.body import MAX_BODY_BYTES

_ALGORITHMS = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA")


def _kind(text: str) -> str:
    if text.lower() not in KINDS:
        raise ValueError(f"{quoted(text)} is not a kind of upstream; {suggest(text, KINDS)}")
    return text.lower()


def _extra_field(text: str) -> str:
    if not text.replace("-", "_").isidentifier():
        raise ValueError(f"{quoted(text)} is not the name of one top-level field")
    if reason := UNSAFE_FIELDS.get(text) or (text.startswith("return_") and UNSAFE_FIELDS["return_*"]):
        raise ValueError(f"{text!r} cannot be forwarded: it {reason}")
    return text


def _api_version(text: str) -> str:
    if not re.fullmatch(r"\d{4}-\d\d-\d\d(-preview)?", text):
        raise ValueError(f"{quoted(text)} is not a version such as 2024-10-21; leave it out for Azure's v1 API")
    return text


def _algorithm(text: str) -> str:
    known = {name.lower(): name for name in _ALGORITHMS}
    if text.lower() not in known:
        raise ValueError(f"{quoted(text)} is not a public-key algorithm; expected one of {', '.join(_ALGORITHMS)}")
    return known[text.lower()]


@dataclass(frozen=True)
class Timeouts:
    connect_seconds: Seconds = 5
    first_byte_seconds: Seconds = 600
    idle_seconds: Seconds = 120
    total_seconds: Seconds = 3600


@dataclass(frozen=True)
class Upstream:
    kind: Annotated[str, _kind]
    urls: tuple[ReplicaConfig, ...]
    discover: Literal["none", "dns"] = "none"
    api_key: Secret | None = None
    entra: bool = False
    api_version: Annotated[str, _api_version] | None = None
    allow_fields: tuple[Annotated[str, _extra_field], ...] = ()
    remote_media: bool | None = None
    probe_tokens_per_day: Count | None = None
    timeouts: Timeouts = Timeouts()
    retries: Annotated[int, whole(0, 10)] = 2

    def __post_init__(self) -> None:
        if not self.urls:
            raise ValueError("urls needs at least one URL")
        if self.kind != "azure" and (self.entra or self.api_version):
            raise ValueError("entra and api_version are for the kind azure")
        if self.entra and self.api_key:
            raise ValueError("give api_key or entra, not both")


@dataclass(frozen=True)
class Prices:
    """For a million tokens."""

    input: Price
    output: Price = Decimal(0)
    cache_read: Price | None = None
    cache_write: Price | None = None
    cache_write_long: Price | None = None


@dataclass(frozen=True)
class Deadline:
    tokens: Positive
    seconds: Seconds


@dataclass(frozen=True)
class Model:
    upstream: str
    name: str | None = None
    context_tokens: Positive | None = None
    fallbacks: tuple[str, ...] = ()
    prices: Prices | None = None
    tokenizer: Path | None = None
    deadlines: tuple[Deadline, ...] = ()

    def __post_init__(self) -> None:
        if len({deadline.tokens for deadline in self.deadlines}) < len(self.deadlines):
            raise ValueError("deadlines has one size twice")


@dataclass(frozen=True)
class Issuer:
    issuer: str
    audience: tuple[str, ...]
    tenants: tuple[str, ...]
    tenant_claim: tuple[str, ...] = ("tenant",)
    jwks_url: PageUrl | None = None
    algorithms: tuple[Annotated[str, _algorithm], ...] = _ALGORITHMS
    leeway_seconds: Annotated[int, whole(0, 600)] = 30

    def __post_init__(self) -> None:
        if not (self.audience and self.tenants and self.tenant_claim and self.algorithms):
            raise ValueError("audience, tenants, tenant_claim and algorithms cannot be empty")
        if self.jwks_url is None and not self.issuer.startswith(("https://", "http://")):
            raise ValueError("an issuer that is not a URL needs jwks_url")


@dataclass(frozen=True)
class Admin:
    token: Secret
    listen: Listen = Address("127.0.0.1", 8081)  # noqa: RUF009 (immutable)


@dataclass(frozen=True)
class Webhook:
    url: PageUrl = field(repr=False)
    secret: Secret


@dataclass(frozen=True)
class HoldSettings:
    request_bytes: Positive = 32 * 2**20
    total_bytes: Positive = 512 * 2**20
    tenant_percent: Annotated[int, whole(1, 100)] = 25


@dataclass(frozen=True)
class LedgerSettings:
    spool: Path
    keep_requests_days: Annotated[int, whole(0, 3650)] = 7
    keep_requests: Count = 500_000


@dataclass(frozen=True, kw_only=True)
class Settings:
    version: Version = FORMAT_VERSION
    listen: Listen = Address("127.0.0.1", 8080)  # noqa: RUF009 (immutable)
    secret: Secret
    previous_secrets: tuple[Secret, ...] = ()
    policies: Path
    state: StateLocation
    ledger: LedgerSettings
    admin: Admin | None = None
    webhook: Webhook | None = None
    hold: HoldSettings = HoldSettings()
    max_body_bytes: Positive = MAX_BODY_BYTES
    drain_seconds: Count = 300
    heartbeat_seconds: Seconds = 15
    upstreams: Mapping[str, Upstream]
    models: Mapping[str, Model]
    issuers: tuple[Issuer, ...] = ()
    profiles: Mapping[str, Profile] = field(default_factory=dict)
