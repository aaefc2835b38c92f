"""Warns of settings that are valid, but risky or probably not meant."""

import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping
from urllib.parse import urlsplit

from cachewall.config.policy import Policy
from cachewall.config.settings import Settings
from cachewall.config.validation import MIN_TOKEN_CHARACTERS
from cachewall.providers.kinds import KINDS

_ADVISED_CHARACTERS = 16
_ADVICE = f"use a random one of {_ADVISED_CHARACTERS} characters or more"
_LOOPBACK_HOSTS = ("127.0.0.1", "::1", "localhost")


def config_warnings(settings: Settings, policies: Mapping[str, Policy]) -> Iterator[str]:
    """Yield the warnings about a valid configuration."""
    if not policies:
        yield f"{settings.policies} holds no policy, so every request is refused"
    yield from _weak_secret_warnings(settings)
    yield from _issuer_warnings(settings)
    yield from _policy_warnings(settings, policies)


def _weak_secret_warnings(settings: Settings) -> Iterator[str]:
    if settings.admin:
        token_length = len(settings.admin.token.value)
        if token_length < MIN_TOKEN_CHARACTERS:
            effect = "the console and /metrics are closed"
            yield f"UNSAFE: `admin.token` is too short to keep anyone out, so {effect}; {_ADVICE}"
        elif token_length < _ADVISED_CHARACTERS:
            yield f"`admin.token` is short; {_ADVICE}"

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


def _policy_warnings(settings: Settings, policies: Mapping[str, Policy]) -> Iterator[str]:
    group_sizes = Counter(policy.cache.group for policy in policies.values())
    for tenant, policy in policies.items():
        plain_name = unicodedata.normalize("NFKC", tenant)
        if plain_name != tenant:
            yield f"{tenant} has full-width or other look-alike characters, so it is not the tenant {plain_name}"
        if not policy.api_keys and not settings.issuers:
            yield f"{tenant} has no API key, so it cannot call"
        if policy.cache.partition == "none":
            yield f"{tenant} has `partition: none`: it may share an upstream's cache with others"
        if policy.cache.scope == "request":
            yield f"{tenant} has `scope: request`: its marker changes every turn, which breaks signed thinking blocks"
        if policy.timing == "off":
            yield f"{tenant} has `timing: off`: it is trusted not to time its neighbours"
        if policy.cache.group and group_sizes[policy.cache.group] == 1:
            yield f"{tenant} is the only member of the group {policy.cache.group}"
