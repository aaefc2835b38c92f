"""Checks the rules that span several keys or files. A configuration that breaks one is refused."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from cachewall.config.accounts import shared_upstreams
from cachewall.config.document import Document, KeyPath, format_key_path
from cachewall.config.policy import Policy, Profile
from cachewall.config.policy_files import PolicyFile
from cachewall.config.problems import Problem, quoted, suggest
from cachewall.config.profiles import default_policy
from cachewall.config.settings import Settings, Upstream
from cachewall.config.values import Secret
from cachewall.providers.kinds import KINDS

MIN_SECRET_CHARACTERS = 32
MIN_TOKEN_CHARACTERS = 12  # of the admin token; a shorter one opens nothing

_ENTRA_VARIABLES = ("AZURE_TENANT_ID", "AZURE_CLIENT_ID", "AZURE_FEDERATED_TOKEN_FILE")
_AWS_VARIABLES = {
    "environment": ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
    "web_identity": ("AWS_ROLE_ARN", "AWS_WEB_IDENTITY_TOKEN_FILE"),
}


class Mistake(NamedTuple):
    """Something wrong with a policy, and the keys that lead to it."""

    keys: KeyPath
    message: str


class Conflict(NamedTuple):
    """A mistake in a policy's file. It may be one only because of what another file says."""

    file: PolicyFile
    mistake: Mistake
    other: PolicyFile | None = None


def settings_problems(document: Document, settings: Settings) -> Iterator[Problem]:
    """Yield what is wrong with cachewall.yaml, beyond the types of its values."""
    yield from _check_secret(document, ("secret",), settings.secret)
    for index, secret in enumerate(settings.previous_secrets):
        yield from _check_secret(document, ("previous_secrets", index), secret)

    for name, upstream in settings.upstreams.items():
        yield from _check_cloud(document, ("upstreams", name), upstream)

    for name, model in settings.models.items():
        keys = ("models", name)
        yield from _check_reference(document, (*keys, "upstream"), "upstream", model.upstream, settings.upstreams)
        if model.dialects and model.upstream in settings.upstreams:
            kind = KINDS[settings.upstreams[model.upstream].kind]
            if kind.other_models and model.dialects[0] not in kind.dialects:
                kind = kind.other_models.kind
            for index, dialect in enumerate(model.dialects):
                place = (*keys, "dialects", index)
                yield from _check_reference(document, place, "dialect of its kind", dialect, kind.dialects)
        if model.tokenizer:
            yield from _check_tokenizer(document, (*keys, "tokenizer"), model.tokenizer)
        for index, fallback in enumerate(model.fallbacks):
            other_models = [other for other in settings.models if other != name]
            yield from _check_reference(document, (*keys, "fallbacks", index), "other model", fallback, other_models)

    for name, profile in settings.profiles.items():
        for mistake in _unknown_models(("profiles", name, "models"), profile.models, settings):
            yield document.problem(*mistake)


def default_profile_problems(
    document: Document, settings: Settings, profiles: Mapping[str, Profile]
) -> Iterator[Problem]:
    """Yield what is wrong with the issuers' default profiles."""
    for index, issuer in enumerate(settings.issuers):
        keys = ("issuers", index, "default_profile")
        try:
            policy = default_policy(issuer, profiles)
        except ValueError as error:
            yield document.problem(keys, str(error))
            continue
        if policy and policy.cache.group:
            yield document.problem(keys, "cannot have a `group`: every tenant of the issuer would share one cache")
        elif policy:
            for mistake in policy_mistakes(policy, settings):
                yield document.problem(keys, f"its {format_key_path(mistake.keys)}: {mistake.message}")


def policy_mistakes(policy: Policy, settings: Settings) -> Iterator[Mistake]:
    """Yield what is wrong with one policy, when it is taken with the settings."""
    yield from _unknown_models(("models",), policy.models, settings)
    for upstream in policy.credentials:
        yield from _unknown_name(("credentials", upstream), "upstream", upstream, settings.upstreams)

    has_group_scope = policy.cache.scope == "group"
    names_a_group = policy.cache.group is not None
    if has_group_scope != names_a_group:
        yield Mistake(("cache", "group"), "`scope: group` and a group's name go together")

    if policy.limits.counts_cost:
        unpriced = [name for name, model in settings.models.items() if policy.allows(name) and not model.prices]
        if unpriced:
            limit = "cost_per_day" if policy.limits.cost_per_day else "cost_per_month"
            advice = "give it `prices`, or leave it out of the tenant's `models`"
            yield Mistake(("limits", limit), f"the model {quoted(unpriced[0])} has no prices to spend it by; {advice}")

    key_names = set()
    for index, key in enumerate(policy.api_keys):
        if key.name and key.name in key_names:
            yield Mistake(("api_keys", index, "name"), f"two keys are named {quoted(key.name)}")
        key_names.add(key.name)


def policy_conflicts(files: Sequence[PolicyFile], settings: Settings) -> Iterator[Conflict]:
    """Yield what is wrong with the policies, when they are taken together and with the settings."""
    file_by_tenant: dict[str, PolicyFile] = {}
    file_by_key_hash: dict[str, PolicyFile] = {}
    for file in files:
        policy = file.policy
        first = file_by_tenant.setdefault(policy.tenant, file)
        if first is not file:
            yield Conflict(file, Mistake(("tenant",), f"{policy.tenant!r} already has a policy in {first.path}"), first)

        for index, key in enumerate(policy.api_keys):
            first = file_by_key_hash.setdefault(key.hash, file)
            if first is not file:
                message = f"the same key is in {first.path}; one key, one tenant"
                yield Conflict(file, Mistake(("api_keys", index), message), first)

        for mistake in policy_mistakes(policy, settings):
            yield Conflict(file, mistake)
    yield from _timing_conflicts(files, settings)


def _check_secret(document: Document, keys: KeyPath, secret: Secret) -> Iterator[Problem]:
    length = len(secret.value)
    if length < MIN_SECRET_CHARACTERS:
        yield document.problem(keys, f"has {length} characters and needs {MIN_SECRET_CHARACTERS} or more")


def _check_cloud(document: Document, keys: KeyPath, upstream: Upstream) -> Iterator[Problem]:
    """Check that a cloud's library is installed, and that the variables which it reads are set."""
    if upstream.entra:
        yield from _check_extra(document, (*keys, "entra"), "azure", "azure.identity", _ENTRA_VARIABLES)
    if upstream.aws:
        variables = _AWS_VARIABLES.get(upstream.aws.source, ())
        yield from _check_extra(document, (*keys, "aws"), "bedrock", "botocore", variables)
    elif upstream.kind == "bedrock":  # Its streams need the library too.
        yield from _check_extra(document, (*keys, "kind"), "bedrock", "botocore")
    if upstream.google:
        yield from _check_extra(document, (*keys, "google"), "vertex", "google.auth")


def _check_extra(
    document: Document, keys: KeyPath, extra: str, module: str, variables: Sequence[str] = ()
) -> Iterator[Problem]:
    package, _, _ = module.partition(".")
    if find_spec(package) is None or find_spec(module) is None:
        yield document.problem(keys, f"needs cachewall's extra `{extra}`: pip install '.[{extra}]'")
        return
    unset_variables = [name for name in variables if not os.environ.get(name)]
    if unset_variables:
        yield document.problem(keys, "needs " + ", ".join(unset_variables))


def _check_tokenizer(document: Document, keys: KeyPath, path: Path) -> Iterator[Problem]:
    if find_spec("tokenizers") is None:
        yield document.problem(keys, "needs cachewall's extra: pip install '.[tokenizer]'")
    elif not path.is_file() and not (path / "tokenizer.json").is_file():
        yield document.problem(keys, f"{path} is neither a tokenizer.json nor a folder with one")


def _check_reference(
    document: Document, keys: KeyPath, noun: str, name: str, known_names: Collection[str]
) -> Iterator[Problem]:
    for mistake in _unknown_name(keys, noun, name, known_names):
        yield document.problem(*mistake)


def _unknown_models(keys: KeyPath, models: tuple[str, ...] | None, settings: Settings) -> Iterator[Mistake]:
    for index, model in enumerate(models or ()):
        yield from _unknown_name((*keys, index), "model", model, settings.models)


def _unknown_name(keys: KeyPath, noun: str, name: str, known_names: Collection[str]) -> Iterator[Mistake]:
    """Yield a mistake if `name` refers to something that is not defined."""
    if name in known_names:
        return
    advice = "write a list as [a, b]" if "," in name else suggest(name, known_names)
    yield Mistake(keys, f"there is no {noun} {quoted(name)}; {advice}")


def _timing_conflicts(files: Sequence[PolicyFile], settings: Settings) -> Iterator[Conflict]:
    """Refuse `timing: off` on an upstream that is shared with a tenant that has `timing: always`.

    A hold blinds the tenant that is held, so one unheld tenant undoes it for its neighbours.
    """
    never_held = [file for file in files if file.policy.timing == "off"]
    if not never_held:
        return
    held_file_by_upstream: dict[str, PolicyFile] = {}
    for file in files:
        if file.policy.timing == "always":
            for upstream in shared_upstreams(file.policy, settings):
                held_file_by_upstream.setdefault(upstream, file)

    for file in never_held:
        for upstream in sorted(shared_upstreams(file.policy, settings)):
            neighbour = held_file_by_upstream.get(upstream)
            if neighbour is not None:
                reason = f"the upstream {upstream} is shared with {neighbour.policy.tenant}, which has `timing: always`"
                yield Conflict(file, Mistake(("timing",), f"cannot be off: {reason}"), neighbour)
