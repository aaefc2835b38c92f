"""The schema of a tenant's policy. The defaults are the `standard` profile."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Annotated, ClassVar, Literal

import re2

from cachewall.config.values import FORMAT_VERSION, KeyHash, Limit, Name, Secret, Url, Version


@lru_cache(maxsize=4096)
def _pattern(text: str) -> str:
    options = re2.Options()
    options.log_errors = False
    try:
        compiled = re2.compile(text, options)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else error.args[0]
        raise ValueError(f"not an RE2 pattern (no look-around or back-references): {reason}") from None
    if compiled.search(""):
        raise ValueError("the pattern matches the empty text")
    return text


@dataclass(frozen=True)
class ReplicaConfig:
    SHORTHAND: ClassVar[str] = "url"

    url: Url
    name: str | None = None
    workers: tuple[Url, ...] = ()


@dataclass(frozen=True)
class Cache:
    scope: Literal["tenant", "user", "group", "request"] = "tenant"
    group: Name | None = None
    partition: Literal["auto", "none"] = "auto"
    signals: Literal["hide", "show"] = "hide"


@dataclass(frozen=True)
class Redact:
    detect: tuple[Literal["secrets", "cards", "emails"], ...] = ()
    patterns: tuple[Annotated[str, _pattern], ...] = ()
    action: Literal["replace", "refuse"] = "replace"


@dataclass(frozen=True)
class Limits:
    requests_per_minute: Limit = None
    tokens_per_minute: Limit = None
    tokens_per_day: Limit = None
    tokens_per_month: Limit = None
    concurrency: Limit = 256
    max_prompt_tokens: Limit = None


@dataclass(frozen=True)
class Credential:
    api_key: Secret | None = None
    urls: tuple[ReplicaConfig, ...] = ()
    dedicated: bool = False

    def __post_init__(self) -> None:
        if self.api_key is None and not self.urls:
            raise ValueError("give the tenant's own api_key, urls or both")


@dataclass(frozen=True, kw_only=True)
class Profile:
    profile: str = "standard"  # the one that these settings start from
    models: tuple[str, ...] | None = None
    cache: Cache = Cache()
    timing: Literal["auto", "always", "off"] = "auto"
    canaries: Literal["plant", "scan", "off"] = "plant"
    redact: Redact = Redact()
    limits: Limits = Limits()

    def allows(self, model: str) -> bool:
        return self.models is None or model in self.models


@dataclass(frozen=True, kw_only=True)
class Policy(Profile):
    version: Version = FORMAT_VERSION
    tenant: Name
    api_keys: tuple[KeyHash, ...] = field(default=(), repr=False)
    credentials: Mapping[str, Credential] = field(default_factory=dict)


BUILT_IN_PROFILES = {
    "standard": Profile(),
    "strict": Profile(timing="always", redact=Redact(detect=("secrets", "cards"))),
}
