"""Checks the rules that span several keys or files. A configuration that breaks one is refused."""

import os
from collections.abc import Collection, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path

from cachewall.config.accounts import shared_upstreams
from cachewall.config.document import Document, KeyPath
from cachewall.config.policy_files import PolicyFile
from cachewall.config.problems import Problem, quoted, suggest
from cachewall.config.settings import Settings
from cachewall.config.values import Secret
from cachewall.providers.kinds import KINDS

MIN_SECRET_CHARACTERS = 32
MIN_TOKEN_CHARACTERS = 12  # of the admin token; a shorter one opens nothing

_ENTRA_VARIABLES = ("AZURE_TENANT_ID", "AZURE_CLIENT_ID", "AZURE_FEDERATED_TOKEN_FILE")


def settings_problems(document: Document, settings: Settings) -> Iterator[Problem]:
    """Yield what is wrong with cachewall.yaml, beyond the types of its values."""
    yield from _check_secret(document, ("secret",), settings.secret)
    for index, secret in enumerate(settings.previous_secrets):
        yield from _check_secret(document, ("previous_secrets", index), secret)

    for name, upstream in settings.upstreams.items():
        if upstream.entra:
            yield from _check_entra(document, ("upstreams", name, "entra"))

    for name, model in settings.models.items():
        keys = ("models", name)
        yield from _check_reference(document, (*keys, "upstream"), "upstream", model.upstream, settings.upstreams)
        if model.dialects and model.upstream in settings.upstreams:
            spoken = KINDS[settings.upstreams[model.upstream].kind].dialects
            for index, name in enumerate(model.dialects):
                yield from _check_reference(document, (*keys, "dialects", index), "dialect of its kind", name, spoken)
        if model.tokenizer:
            yield from _check_tokenizer(document, (*keys, "tokenizer"), model.tokenizer)
        for index, fallback in enumerate(model.fallbacks):
            other_models = [other for other in settings.models if other != name]
            yield from _check_reference(document, (*keys, "fallbacks", index), "other model", fallback, other_models)

    for name, profile in settings.profiles.items():
        yield from _check_allowed_models(document, ("profiles", name, "models"), profile.models, settings)


def policy_problems(files: Sequence[PolicyFile], settings: Settings) -> Iterator[Problem]:
    """Yield what is wrong with the policies, when they are taken together and with the settings."""
    file_by_tenant: dict[str, PolicyFile] = {}
    file_by_key_hash: dict[str, PolicyFile] = {}
    known_models = set(settings.models)
    for file in files:
        policy = file.policy
        first = file_by_tenant.setdefault(policy.tenant, file)
        if first is not file:
            yield file.problem(("tenant",), f"{policy.tenant!r} already has a policy in {first.path}")

        for index, key_hash in enumerate(policy.api_keys):
            first = file_by_key_hash.setdefault(key_hash, file)
            if first is not file:
                yield file.problem(("api_keys", index), f"the same key is in {first.path}; one key, one tenant")

        if policy.models and not known_models.issuperset(policy.models):
            yield from _check_allowed_models(file, ("models",), policy.models, settings)
        for upstream in policy.credentials:
            yield from _check_reference(file, ("credentials", upstream), "upstream", upstream, settings.upstreams)

        has_group_scope = policy.cache.scope == "group"
        names_a_group = policy.cache.group is not None
        if has_group_scope != names_a_group:
            yield file.problem(("cache", "group"), "`scope: group` and a group's name go together")
    yield from _check_timing_conflicts(files, settings)


def _check_secret(document: Document, keys: KeyPath, secret: Secret) -> Iterator[Problem]:
    length = len(secret.value)
    if length < MIN_SECRET_CHARACTERS:
        yield document.problem(keys, f"has {length} characters and needs {MIN_SECRET_CHARACTERS} or more")


def _check_entra(document: Document, keys: KeyPath) -> Iterator[Problem]:
    if find_spec("azure") is None or find_spec("azure.identity") is None:
        yield document.problem(keys, "needs cachewall's extra `azure`: pip install '.[azure]'")
        return
    unset_variables = [name for name in _ENTRA_VARIABLES if not os.environ.get(name)]
    if unset_variables:
        yield document.problem(keys, "needs " + ", ".join(unset_variables))


def _check_tokenizer(document: Document, keys: KeyPath, path: Path) -> Iterator[Problem]:
    if find_spec("tokenizers") is None:
        yield document.problem(keys, "needs cachewall's extra: pip install '.[tokenizer]'")
    elif not path.is_file() and not (path / "tokenizer.json").is_file():
        yield document.problem(keys, f"{path} is neither a tokenizer.json nor a folder with one")


def _check_allowed_models(
    document: Document | PolicyFile, keys: KeyPath, models: tuple[str, ...] | None, settings: Settings
) -> Iterator[Problem]:
    if models is None:
        return
    for index, model in enumerate(models):
        yield from _check_reference(document, (*keys, index), "model", model, settings.models)


def _check_reference(
    document: Document | PolicyFile, keys: KeyPath, noun: str, name: str, known_names: Collection[str]
) -> Iterator[Problem]:
    """Yield a problem if `name` refers to something that is not defined."""
    if name in known_names:
        return
    advice = "write a list as [a, b]" if "," in name else suggest(name, known_names)
    yield document.problem(keys, f"there is no {noun} {quoted(name)}; {advice}")


def _check_timing_conflicts(files: Sequence[PolicyFile], settings: Settings) -> Iterator[Problem]:
    """Refuse `timing: off` on an upstream that is shared with a tenant that has `timing: always`.

    A hold blinds the tenant that is held, so one unheld tenant undoes it for its neighbours.
    """
    never_held = [file for file in files if file.policy.timing == "off"]
    if not never_held:
        return
    held_tenant_by_upstream: dict[str, str] = {}
    for file in files:
        if file.policy.timing == "always":
            for upstream in shared_upstreams(file.policy, settings):
                held_tenant_by_upstream.setdefault(upstream, file.policy.tenant)

    for file in never_held:
        for upstream in sorted(shared_upstreams(file.policy, settings)):
            neighbour = held_tenant_by_upstream.get(upstream)
            if neighbour is not None:
                reason = f"the upstream {upstream} is shared with {neighbour}, which has `timing: always`"
                yield file.problem(("timing",), f"cannot be off: {reason}")
