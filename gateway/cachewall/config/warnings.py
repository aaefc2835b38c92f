"""Warns of settings that are valid, but risky or probably not meant."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from urllib.parse import urlsplit

from cachewall.config.accounts import shared_upstreams
from cachewall.config.policy import Policy
from cachewall.config.settings import Settings
from cachewall.config.validation import MIN_TOKEN_CHARACTERS
from cachewall.providers.kinds import KINDS, kind_serving

_BYTES_PER_TOKEN = 4
_ADVISED_CHARACTERS = 16
_ADVICE = f"use a random one of {_ADVISED_CHARACTERS} characters or more"
_LOOPBACK_HOSTS = ("127.0.0.1", "::1", "localhost")


def config_warnings(settings: Settings, policies: Mapping[str, Policy]) -> Iterator[str]:
    """Yield the warnings about a valid configuration."""
    if not policies:
        yield f"{settings.policies} holds no policy, so every request is refused unless its tenant is managed"
    yield from _weak_secret_warnings(settings)
    yield from _issuer_warnings(settings)
    yield from _cloud_warnings(settings)
    yield from tenant_warnings(settings, policies)
    yield from _short_prefix_warnings(settings)


def tenant_warnings(settings: Settings, policies: Mapping[str, Policy]) -> Iterator[str]:
    """Yield the warnings that concern tenants."""
    yield from _policy_warnings(settings, policies)
    yield from _observation_warnings(settings, policies)


def _weak_secret_warnings(settings: Settings) -> Iterator[str]:
    if settings.admin:
        token_length = len(settings.admin.token.value)
        if token_length < MIN_TOKEN_CHARACTERS:
            effect = "the console and /metrics are closed"
            yield f"UNSAFE: `admin.token` is too short to keep anyone out, so {effect}; {_ADVICE}"
        elif token_length < _ADVISED_CHARACTERS:
            yield f"`admin.token` is short; {_ADVICE}"
        if settings.admin.read_token and len(settings.admin.read_token.value) < MIN_TOKEN_CHARACTERS:
            yield f"UNSAFE: `admin.read_token` is too short to keep anyone out, so it opens nothing; {_ADVICE}"

    if settings.webhook and len(settings.webhook.secret.value) < _ADVISED_CHARACTERS:
        yield f"UNSAFE: `webhook.secret` is so short that others could sign an incident; {_ADVICE}"

    for name, upstream in settings.upstreams.items():
        key_is_short = upstream.api_key is not None and len(upstream.api_key.value) < MIN_TOKEN_CHARACTERS
        if key_is_short and KINDS[upstream.kind].self_hosted:
            yield f"the `api_key` of {name} is short, and whoever guesses it can go round the gateway; {_ADVICE}"


def _issuer_warnings(settings: Settings) -> Iterator[str]:
    for issuer in settings.issuers:
        key_source = urlsplit(issuer.jwks_url or issuer.issuer)
        if key_source.scheme == "http" and key_source.hostname not in _LOOPBACK_HOSTS:
            yield f"the keys of {issuer.issuer} are fetched without TLS"


def _cloud_warnings(settings: Settings) -> Iterator[str]:
    for name, upstream in settings.upstreams.items():
        if upstream.kind == "bedrock" and not (upstream.api_key or upstream.aws):
            yield f"{name} has neither `api_key` nor `aws`, and the gateway looks for no credentials by itself"
        if upstream.kind == "vertex" and not (upstream.api_key or upstream.google):
            yield f"{name} has neither `api_key` nor `google`, and the gateway looks for no credentials by itself"
        if upstream.kind == "vertex" and not all("/locations/" in replica.url for replica in upstream.urls):
            yield f"a URL of {name} does not end in /v1/projects/PROJECT/locations/LOCATION, as Vertex AI's do"


def _policy_warnings(settings: Settings, policies: Mapping[str, Policy]) -> Iterator[str]:
    group_sizes = Counter(policy.cache.group for policy in policies.values())
    for tenant, policy in policies.items():
        plain_name = unicodedata.normalize("NFKC", tenant)
        if plain_name != tenant:
            yield f"{tenant} has full-width or other look-alike characters, so it is not the tenant {plain_name}"
        if not policy.api_keys and not settings.issuers:
            yield f"{tenant} has no API key, so it cannot call"
        if policy.is_observed:
            continue
        if policy.cache.signals == "always":
            yield f"{tenant} has `signals: always` beside a partition or a hold, so it counts as `signals: show`"
        if policy.cache.partition == "none":
            yield f"{tenant} has `partition: none`: it may share an upstream's cache with others"
        if policy.cache.scope == "request":
            yield f"{tenant} has `scope: request`: its marker changes every turn, which breaks signed thinking blocks"
        if policy.timing == "off":
            yield f"{tenant} has `timing: off`: it is trusted not to time its neighbours"
        if policy.cache.group and group_sizes[policy.cache.group] == 1:
            yield f"{tenant} is the only member of the group {policy.cache.group}"


def _observation_warnings(settings: Settings, policies: Mapping[str, Policy]) -> Iterator[str]:
    observed = [policy for policy in policies.values() if policy.is_observed]
    if not observed:
        return
    first = observed[0].tenant
    who = f"{first} is" if len(observed) == 1 else f"{first} and {len(observed) - 1} more are"
    yield f"{who} only observed: such a tenant shares the upstream's cache, and sees its true counts"

    def upstreams_of(group: Iterable[Policy]) -> set[str]:
        return {upstream for policy in group for upstream in shared_upstreams(policy, settings)}

    partitioned = [policy for policy in policies.values() if policy.cache.partition != "none"]
    for upstream in sorted(upstreams_of(observed) & upstreams_of(partitioned)):
        yield f"{upstream} has both observed and partitioned tenants: the observed are trusted not to guess a marker"


def _short_prefix_warnings(settings: Settings) -> Iterator[str]:
    for model_name, model in settings.models.items():
        kind_name = settings.upstreams[model.upstream].kind
        kind = kind_serving(kind_name, model.name or model_name, frozenset(model.dialects or ()))
        least_tokens = kind.least_cached_tokens
        for name, prefix in model.public_prefixes.items():
            size_bytes = len(prefix.system.value.encode()) + len(prefix.tools.json if prefix.tools else "")
            tokens = size_bytes // _BYTES_PER_TOKEN
            if tokens < least_tokens:
                yield (
                    f"the public prefix {name} of {model_name} has about {tokens} tokens, and is too short to save "
                    f"anything: {kind_name} caches no prefix shorter than {least_tokens}"
                )
