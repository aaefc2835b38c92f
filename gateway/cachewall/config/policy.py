"""The schema of a tenant's policy. A field's name is its YAML key, and the defaults are the `standard` profile."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Annotated, ClassVar, Literal

import re2

from cachewall.config.values import (
    FORMAT_VERSION,
    Expiry,
    KeyHash,
    Limit,
    Money,
    Name,
    Secret,
    Url,
    Version,
    Weight,
    integer_parser,
    parse_limit,
)


@lru_cache(maxsize=4096)
def _parse_pattern(text: str) -> str:
    """Check that text is an RE2 pattern that can be used for redaction. Many policies repeat the same ones."""
    options = re2.Options()
    options.log_errors = False
    try:
        compiled = re2.compile(text, options)
    except re2.error as error:
        reason = error.args[0]
        if isinstance(reason, bytes):
            reason = reason.decode(errors="replace")
        raise ValueError(f"not an RE2 pattern (no look-around or back-references): {reason}") from None
    if compiled.search(""):
        raise ValueError("the pattern matches the empty text")
    return text


def _parse_days(text: str) -> int | None:
    days = parse_limit(text)
    if days is not None and days > 30:
        raise ValueError(f"{text} is more than the 30 days that providers allow; write `unlimited` for no expiry")
    return days


@dataclass(frozen=True)
class ReplicaConfig:
    """One server of an upstream."""

    SHORTHAND: ClassVar[str] = "url"  # A single value in place of the mapping is read as this key.

    url: Url
    name: str | None = None
    workers: tuple[Url, ...] = ()  # the servers behind it, if it is a router
    weight: Weight = 1  # With 0, it serves only while no other replica is healthy.


@dataclass(frozen=True)
class Cache:
    """Who shares a prompt cache with a tenant's request, and whether the tenant sees its cache counts."""

    scope: Literal["tenant", "user", "group", "request"] = "tenant"
    group: Name | None = None
    partition: Literal["auto", "none"] = "auto"
    signals: Literal["hide", "show", "always"] = "hide"
    public: Literal["share", "private"] = "share"


@dataclass(frozen=True)
class Redact:
    """What is kept out of a tenant's prompts, and whether a match is replaced or refuses the request."""

    detect: tuple[Literal["secrets", "cards", "emails"], ...] = ()
    patterns: tuple[Annotated[str, _parse_pattern], ...] = ()
    action: Literal["replace", "refuse"] = "replace"


@dataclass(frozen=True)
class Limits:
    """A tenant's rate limits and budgets. None means unlimited."""

    requests_per_minute: Limit = None
    tokens_per_minute: Limit = None
    tokens_per_day: Limit = None
    tokens_per_month: Limit = None
    cost_per_day: Money = None
    cost_per_month: Money = None
    concurrency: Limit = 256
    max_prompt_tokens: Limit = None

    @property
    def counts_tokens(self) -> bool:
        """Whether any limit is on the tokens of all requests together."""
        return bool(self.tokens_per_minute or self.tokens_per_day or self.tokens_per_month)

    @property
    def counts_cost(self) -> bool:
        """Whether there is a budget in money."""
        return bool(self.cost_per_day or self.cost_per_month)

    @property
    def has_budget(self) -> bool:
        """Whether there is a budget for a day or a month, in tokens or in money."""
        return bool(self.tokens_per_day or self.tokens_per_month or self.cost_per_day or self.cost_per_month)


@dataclass(frozen=True)
class Storage:
    """What a tenant may keep and queue at providers, whose own quotas all tenants share. None means unlimited."""

    files: Annotated[int, integer_parser(0, 10_000)] = 1000
    bytes: Limit = 10 * 2**30
    days: Annotated[int | None, _parse_days] = 30  # after which a file on the operator's account expires
    open_batches: Annotated[int, integer_parser(0, 1000)] = 20
    queued_tokens: Limit = 100_000_000  # of the prompts in its open batches


@dataclass(frozen=True)
class ApiKey:
    """One of a tenant's keys, known only by its hash."""

    SHORTHAND: ClassVar[str] = "hash"

    hash: KeyHash
    name: Name | None = None
    expires: Expiry | None = None

    @property
    def label(self) -> str:
        """What the ledger calls the key: its name, or else the start of its hash."""
        return self.name or self.hash[: len("sha256:") + 8]


@dataclass(frozen=True)
class Credential:
    """A tenant's own key or servers for an upstream, in place of the operator's."""

    api_key: Secret | None = None
    urls: tuple[ReplicaConfig, ...] = ()
    dedicated: bool = False  # whether no one else uses the account

    def __post_init__(self) -> None:
        if self.api_key is None and not self.urls:
            raise ValueError("give the tenant's own api_key, urls or both")


@dataclass(frozen=True, kw_only=True)
class Profile:
    """The part of a policy that several tenants can have in common."""

    profile: str = "standard"  # the one that these settings start from
    models: tuple[str, ...] | None = None  # None allows all
    cache: Cache = Cache()
    timing: Literal["auto", "always", "off"] = "auto"
    canaries: Literal["plant", "scan", "off"] = "plant"
    redact: Redact = Redact()
    limits: Limits = Limits()
    storage: Storage = Storage()

    @property
    def is_observed(self) -> bool:
        """Whether the tenant's requests are only measured: it has no partition, no hold and true cache counts."""
        return self.cache.signals == "always" and self.cache.partition == "none" and self.timing == "off"

    @property
    def plants_canaries(self) -> bool:
        """Whether each prompt gets a canary. Without a partition, that would make one."""
        return self.canaries == "plant" and self.cache.partition != "none"

    def allows(self, model: str) -> bool:
        """Say whether the tenant may call a model."""
        return self.models is None or model in self.models


@dataclass(frozen=True, kw_only=True)
class Policy(Profile):
    """One tenant's file."""

    version: Version = FORMAT_VERSION
    tenant: Name
    enabled: bool = True
    api_keys: tuple[ApiKey, ...] = field(default=(), repr=False)
    credentials: Mapping[str, Credential] = field(default_factory=dict)  # by upstream

    @property
    def identity(self) -> str:
        """What the tenant's salts, canaries and sealed ids derive from."""
        return self.tenant

    @property
    def status_name(self) -> str:
        """The name under which the console shows the tenant's level."""
        return self.tenant


@dataclass(frozen=True, kw_only=True)
class ManagedPolicy(Policy):
    """The policy of a tenant that lives in the store."""

    incarnation: str  # random, and new each time that the name is added

    @property
    def identity(self) -> str:
        """What the tenant's salts, canaries and sealed ids derive from. No earlier tenant of this name had it."""
        return identity_of(self.tenant, self.incarnation)


@dataclass(frozen=True, kw_only=True)
class DefaultPolicy(Policy):
    """The policy that an issuer's `default_profile` gives to a tenant that has none.

    A configuration has one for each such profile, under its `status_name`, which stands for all of those tenants.
    """

    @property
    def status_name(self) -> str:
        """The name under which the console shows the level of all tenants with this default."""
        return default_name(self.profile)


def default_name(profile: str) -> str:
    """Return the name that stands for the tenants with a default profile. No tenant's name has a space."""
    return f"default profile {profile}"


def identity_of(tenant: str, incarnation: str) -> str:
    """Join a managed tenant's name and incarnation. No name has the sign between them."""
    return f"{tenant}#{incarnation}"


def name_in(identity: str) -> str:
    """Return the name of the tenant that has this identity."""
    return identity.partition("#")[0]


BUILT_IN_PROFILES = {
    "standard": Profile(),
    "strict": Profile(cache=Cache(public="private"), timing="always", redact=Redact(detect=("secrets", "cards"))),
}
# A profile of the same name in cachewall.yaml takes the place of one of these.
REPLACEABLE_PROFILES = {
    "observe": Profile(cache=Cache(partition="none", signals="always"), timing="off", canaries="scan")
}
