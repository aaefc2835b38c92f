"""The rules that span keys or files."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from importlib.util import find_spec
from urllib.parse import urlsplit

from cachewall.config.accounts import shared_upstreams
from cachewall.config.document import Document
from cachewall.config.policy import Policy
from cachewall.config.problems import Problem, quoted, suggest
from cachewall.config.reader import Keys
from cachewall.config.settings import Settings
from cachewall.upstreams.kinds import KINDS

MIN_SECRET_CHARACTERS = 32
MIN_TOKEN_CHARACTERS = 12  # of the admin token; a shorter one opens nothing
_ADVISED_CHARACTERS = 16

Loaded = Sequence[tuple[Document, Policy]]


def settings_problems(document: Document, settings: Settings) -> Iterator[Problem]:
    secrets: dict[Keys, str] = {("previous_secrets", i): s.value for i, s in enumerate(settings.previous_secrets)}
    for keys, value in ({("secret",): settings.secret.value} | secrets).items():
        if len(value) < MIN_SECRET_CHARACTERS:
            yield document.problem(keys, f"has {len(value)} characters and needs {MIN_SECRET_CHARACTERS} or more")
    for name, upstream in settings.upstreams.items():
        if upstream.entra and (lacking := _entra_lacks()):
            yield document.problem(("upstreams", name, "entra"), f"needs {lacking}")
    for name, model in settings.models.items():
        yield from _unknown(document, ("models", name, "upstream"), "upstream", model.upstream, settings.upstreams)
        if model.tokenizer and not find_spec("tokenizers"):
            yield document.problem(("models", name, "tokenizer"), "needs cachewall's extra: pip install '.[tokenizer]'")
        elif model.tokenizer and not (model.tokenizer.is_file() or (model.tokenizer / "tokenizer.json").is_file()):
            yield document.problem(
                ("models", name, "tokenizer"), f"{model.tokenizer} is neither a tokenizer.json nor a folder with one"
            )
        for i, fallback in enumerate(model.fallbacks):
            others = [other for other in settings.models if other != name]
            yield from _unknown(document, ("models", name, "fallbacks", i), "other model", fallback, others)
    for name, profile in settings.profiles.items():
        for i, allowed in enumerate(profile.models or ()):
            yield from _unknown(document, ("profiles", name, "models", i), "model", allowed, settings.models)


def policy_problems(loaded: Loaded, settings: Settings) -> Iterator[Problem]:
    files: dict[str, Document] = {}
    key_owners: dict[str, Document] = {}
    for document, policy in loaded:
        if (first := files.setdefault(policy.tenant, document)) is not document:
            yield document.problem(("tenant",), f"{policy.tenant!r} already has a policy in {first.path}")
        for i, key in enumerate(policy.api_keys):
            if (first := key_owners.setdefault(key, document)) is not document:
                yield document.problem(("api_keys", i), f"the same key is in {first.path}; one key, one tenant")
        for i, model in enumerate(policy.models or ()):
            yield from _unknown(document, ("models", i), "model", model, settings.models)
        for upstream in policy.credentials:
            yield from _unknown(document, ("credentials", upstream), "upstream", upstream, settings.upstreams)
        if (policy.cache.scope == "group") != (policy.cache.group is not None):
            yield document.problem(("cache", "group"), "`scope: group` and a group's name go together")
    yield from _untrusted_stopwatches(loaded, settings)


def warnings(settings: Settings, policies: Mapping[str, Policy]) -> Iterator[str]:
    if not policies:
        yield f"{settings.policies} holds no policy, so every request is refused"
    yield from _weak_secrets(settings)
    for issuer in settings.issuers:
        source = urlsplit(issuer.jwks_url or issuer.issuer)
        if source.scheme == "http" and source.hostname not in ("127.0.0.1", "::1", "localhost"):
            yield f"the keys of {issuer.issuer} are fetched without TLS"
    groups = Counter(policy.cache.group for policy in policies.values())
    for tenant, policy in policies.items():
        if not policy.api_keys and not settings.issuers:
            yield f"{tenant} has no API key, so it cannot call"
        if policy.cache.partition == "none":
            yield f"{tenant} has `partition: none`: it may share an upstream's cache with others"
        if policy.cache.scope == "request":
            yield f"{tenant} has `scope: request`: its marker changes every turn, which breaks signed thinking blocks"
        if policy.timing == "off":
            yield f"{tenant} has `timing: off`: it is trusted not to time its neighbours"
        if policy.cache.group and groups[policy.cache.group] == 1:
            yield f"{tenant} is the only member of the group {policy.cache.group}"


def _weak_secrets(settings: Settings) -> Iterator[str]:
    advice = f"use a random one of {_ADVISED_CHARACTERS} characters or more"
    if settings.admin and len(settings.admin.token.value) < MIN_TOKEN_CHARACTERS:
        yield f"UNSAFE: `admin.token` is too short to keep anyone out, so the console and /metrics are closed; {advice}"
    elif settings.admin and len(settings.admin.token.value) < _ADVISED_CHARACTERS:
        yield f"`admin.token` is short; {advice}"
    if settings.webhook and len(settings.webhook.secret.value) < _ADVISED_CHARACTERS:
        yield f"UNSAFE: `webhook.secret` is so short that others could sign an incident; {advice}"
    for name, upstream in settings.upstreams.items():
        if KINDS[upstream.kind].self_hosted and upstream.api_key and len(upstream.api_key.value) < MIN_TOKEN_CHARACTERS:
            yield f"the `api_key` of {name} is short, and whoever guesses it can go round the gateway; {advice}"


def _entra_lacks() -> str:
    if not (find_spec("azure") and find_spec("azure.identity")):
        return "cachewall's extra `azure`: pip install '.[azure]'"
    names = ("AZURE_TENANT_ID", "AZURE_CLIENT_ID", "AZURE_FEDERATED_TOKEN_FILE")
    return ", ".join(name for name in names if not os.environ.get(name))


def _untrusted_stopwatches(loaded: Loaded, settings: Settings) -> Iterator[Problem]:
    """A hold blinds the tenant that is held, so one unheld tenant undoes it for its neighbours."""
    wary: dict[str, list[str]] = defaultdict(list)
    for _, policy in loaded:
        if policy.timing == "always":
            for upstream in shared_upstreams(policy, settings):
                wary[upstream].append(policy.tenant)
    for document, policy in loaded:
        if policy.timing == "off":
            for upstream in sorted(shared_upstreams(policy, settings) & wary.keys()):
                neighbour = f"{wary[upstream][0]}, which has `timing: always`"
                yield document.problem(
                    ("timing",), f"cannot be off: the upstream {upstream} is shared with {neighbour}"
                )


def _unknown(document: Document, keys: Keys, noun: str, name: str, known: Collection[str]) -> Iterator[Problem]:
    if name not in known:
        hint = "write a list as [a, b]" if "," in name else suggest(name, known)
        yield document.problem(keys, f"there is no {noun} {quoted(name)}; {hint}")
