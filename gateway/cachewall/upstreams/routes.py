"""Where a tenant's request for a model goes, and on whose account."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from cachewall.config.network import DIRECT
from cachewall.config.policy import Policy, ReplicaConfig
from cachewall.config.settings import Deadline, Settings, Upstream
from cachewall.config.values import Secret
from cachewall.dialects.public.declared import PublicPrefix, prefixes_of
from cachewall.providers.kinds import Kind, Rendering, kind_serving
from cachewall.upstreams.transport import Endpoint
from cachewall.walls.ownership import account_of

# These name the operator's account, so they do not go with a tenant's own key.
_ACCOUNT_HEADERS = ("openai-organization", "openai-project", "anthropic-workspace-id", "x-goog-user-project")


@dataclass(frozen=True)
class Route:
    """One model on one upstream, with the account and the replicas that serve it."""

    model: str  # as tenants name it
    upstream_model: str
    upstream_name: str
    upstream: Upstream
    kind: Kind  # with only the dialects that this model is served in
    replicas: tuple[ReplicaConfig, ...]
    api_key: Secret | None
    owner: str | None  # the tenant whose own account this is, or None for the operator's
    dedicated: bool
    context_tokens: int | None = None
    max_output_tokens: int | None = None
    tokenizer: Path | None = None
    deadlines: tuple[Deadline, ...] = ()
    public_prefixes: tuple[PublicPrefix, ...] = ()  # the longest first

    @cached_property
    def account(self) -> bytes:
        """An identifier of the upstream account, to which the ids of stored objects are bound."""
        return account_of(self.upstream_name, self.owner)

    @cached_property
    def key(self) -> str:
        """The route's key in the store. All names of one upstream model on one account have the same."""
        return f"{self.upstream_name}\t{self.owner or ''}\t{self.upstream_model}"

    @cached_property
    def urls_owner(self) -> str | None:
        """The tenant whose own URLs the replicas are, or None if they are the operator's."""
        if self.replicas == self.upstream.urls:
            return None
        return self.owner

    @cached_property
    def has_own_servers(self) -> bool:
        """Whether the tenant runs the replicas itself, and so can make them send anything."""
        return self.owner is not None and self.replicas != self.upstream.urls

    @cached_property
    def rendering(self) -> Rendering:
        """How the upstream turns a request into a prompt."""
        return self.kind.rendering

    @cached_property
    def remote_media(self) -> bool:
        """Whether a request may have the upstream fetch a URL. By default only a provider that is no cloud may."""
        if self.upstream.remote_media is not None:
            return self.upstream.remote_media
        return not self.kind.self_hosted and not self.kind.is_cloud and self.upstream.kind != "generic"

    @cached_property
    def fixed_headers(self) -> dict[str, str]:
        """The headers that the operator has given. They may be secrets, so a tenant's own servers get none."""
        if self.has_own_servers:
            return {}
        headers = self.upstream.fixed_headers()
        if self.owner:
            return {name: value for name, value in headers.items() if name not in _ACCOUNT_HEADERS}
        return headers

    @cached_property
    def keys(self) -> tuple[str, ...]:
        """The secrets that go with each request, and that no reply may show."""
        keys = [self.api_key.value] if self.api_key else []
        if not self.has_own_servers:
            keys += [header.value for header in self.upstream.headers.values() if header.is_secret]
        return tuple(keys)

    @cached_property
    def betas(self) -> tuple[str, ...] | None:
        """Patterns for those of Anthropic's betas that may go upstream. None allows all."""
        if self.upstream.betas is None:
            return self.kind.betas
        return self.upstream.betas

    def reaching(self, endpoint: Endpoint) -> Endpoint:
        """Return a replica's endpoint with the way to reach it. A tenant's own servers get the proxy alone."""
        upstream = self.upstream
        proxy = DIRECT if upstream.discover == "dns" else upstream.proxy
        tls = None if self.has_own_servers else upstream.tls
        return Endpoint(endpoint.url, endpoint.host, self.urls_owner, tls, proxy)


def shared_route_for(settings: Settings, model: str) -> Route:
    """Return the route to a model on the operator's account."""
    model_settings = settings.models[model]
    upstream = settings.upstreams[model_settings.upstream]
    upstream_model = model_settings.name or model
    return Route(
        model=model,
        upstream_model=upstream_model,
        upstream_name=model_settings.upstream,
        upstream=upstream,
        kind=kind_serving(upstream.kind, upstream_model, frozenset(model_settings.dialects or ())),
        replicas=upstream.urls,
        api_key=upstream.api_key,
        owner=None,
        dedicated=False,
        context_tokens=model_settings.context_tokens,
        max_output_tokens=model_settings.max_output_tokens,
        tokenizer=model_settings.tokenizer,
        deadlines=model_settings.deadlines,
        public_prefixes=prefixes_of(model_settings.public_prefixes),
    )


def own_route_for(shared_route: Route, policy: Policy) -> Route:
    """Return the same route on the account of a tenant that has credentials for its upstream."""
    upstream = shared_route.upstream
    credentials = policy.credentials[shared_route.upstream_name]
    return replace(
        shared_route,
        replicas=_without_shared_names(credentials.urls, upstream) or upstream.urls,
        api_key=credentials.api_key,  # Even if it has none: the shared key never goes to a tenant's own URL.
        owner=policy.tenant,
        dedicated=credentials.dedicated,
    )


def _without_shared_names(tenant_replicas: tuple[ReplicaConfig, ...], upstream: Upstream) -> tuple[ReplicaConfig, ...]:
    """Drop the name of each of a tenant's own servers that has that of a shared one, as findings are stored by name."""
    shared_urls = {replica.name: replica.url for replica in upstream.urls if replica.name}
    replicas = []
    for replica in tenant_replicas:
        if replica.name in shared_urls and shared_urls[replica.name] != replica.url:
            replicas.append(replace(replica, name=None))
        else:
            replicas.append(replica)
    return tuple(replicas)
