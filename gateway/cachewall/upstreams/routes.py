"""Where a tenant's request for a model goes."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from cachewall.config.policy import Policy, ReplicaConfig
from cachewall.config.settings import Deadline, Settings, Upstream
from cachewall.config.values import Secret
from cachewall.dialects.forms import Rendering
from cachewall.upstreams.kinds import KINDS, Kind
from cachewall.walls.ownership import account_of


@dataclass(frozen=True)
class Route:
    model: str  # as tenants name it
    upstream_model: str
    upstream_name: str
    upstream: Upstream
    kind: Kind
    replicas: tuple[ReplicaConfig, ...]
    api_key: Secret | None
    owner: str | None  # the tenant whose own account this is
    dedicated: bool
    context_tokens: int | None = None
    tokenizer: Path | None = None
    deadlines: tuple[Deadline, ...] = ()

    @cached_property
    def account(self) -> bytes:
        return account_of(self.upstream_name, self.owner)

    @cached_property
    def key(self) -> str:
        """The same for all names of one upstream model on one account."""
        return f"{self.upstream_name}\t{self.owner or ''}\t{self.upstream_model}"

    @cached_property
    def rendering(self) -> Rendering:
        kind = self.kind
        return Rendering(kind.keeps_order, kind.caches_at_breakpoints, kind.drops_turns, kind.takes_system)

    @cached_property
    def remote_media(self) -> bool:
        allowed = self.upstream.remote_media
        return not (self.kind.self_hosted or self.upstream.kind == "generic") if allowed is None else allowed


def route_for(settings: Settings, policy: Policy | None, model: str) -> Route:
    """With no policy, on the operator's account."""
    entry = settings.models[model]
    upstream = settings.upstreams[entry.upstream]
    own = policy.credentials.get(entry.upstream) if policy else None
    return Route(
        model=model,
        upstream_model=entry.name or model,
        upstream_name=entry.upstream,
        upstream=upstream,
        kind=KINDS[upstream.kind],
        replicas=_named_apart(own.urls, upstream) if own and own.urls else upstream.urls,
        api_key=own.api_key if own else upstream.api_key,  # The shared key never goes to a tenant's own URL.
        owner=policy.tenant if policy and own else None,
        dedicated=bool(own and own.dedicated),
        context_tokens=entry.context_tokens,
        tokenizer=entry.tokenizer,
        deadlines=entry.deadlines,
    )


def _named_apart(own: tuple[ReplicaConfig, ...], upstream: Upstream) -> tuple[ReplicaConfig, ...]:
    """Findings are stored by a replica's name, so a tenant's own server cannot have that of a shared one."""
    shared_urls = {replica.name: replica.url for replica in upstream.urls if replica.name}
    return tuple(
        replica if shared_urls.get(replica.name or "", replica.url) == replica.url else replace(replica, name=None)
        for replica in own
    )
