"""Adds the managed tenants to a configuration that was loaded from files."""

from dataclasses import replace
from typing import NamedTuple

from cachewall.config.accounts import correct_unsafe_policies
from cachewall.config.document import format_key_path
from cachewall.config.load import Config
from cachewall.config.policy import ManagedPolicy
from cachewall.config.problems import Problem, StandingProblem
from cachewall.config.validation import policy_mistakes
from cachewall.state.tenant_copy import ManagedTenants
from cachewall.state.tenant_records import TenantRecord
from cachewall.tenants.managed.stored_policy import api_keys_of, policy_in_effect
from cachewall.tenants.snapshot import keyring_of

_MAX_PROBLEMS = 20
_REFUSED = "the tenant is refused until that is mended"


class _Resolved(NamedTuple):
    """A record's policy under some settings, and what is wrong with it there."""

    record: TenantRecord
    policy: ManagedPolicy
    mistakes: list[str]


class TenantMerger:
    """Adds managed tenants to a configuration. It keeps each policy until its record or the settings change."""

    def __init__(self) -> None:
        self._basis: object = None
        self._resolved: dict[str, _Resolved] = {}

    def merge(self, config: Config, tenants: ManagedTenants) -> Config:
        """Return the configuration with the managed tenants. This blocks.

        A file's tenant goes before one of the same name.
        """
        if not (tenants.records or tenants.unreadable or tenants.lost):
            return config
        basis = (config.settings, config.sources.profiles)
        if basis != self._basis:
            self._basis = basis
            self._resolved = {}

        policies = dict(config.policies)
        file_key_hashes = {key.hash for policy in policies.values() for key in policy.api_keys}
        mistakes = []
        for name in tenants.unreadable:
            mistakes.append((name, f"its stored record cannot be read; {_REFUSED}"))
            policies.setdefault(name, ManagedPolicy(tenant=name, incarnation="", enabled=False, models=()))
        former_tenants = set(tenants.lost)
        for name, record in tenants.records.items():
            if record.removed:
                former_tenants.add(name)
                continue
            if name in policies:
                mistakes.append((name, "is not in force, since a policy file has the same tenant; remove one of them"))
                continue
            resolved = self._resolved.get(name)
            if resolved is None or resolved.record is not record:
                resolved = self._resolved[name] = _resolve(record, config)
            policies[name] = resolved.policy
            for mistake in resolved.mistakes:
                mistakes.append((name, mistake))
            for key in record.keys:
                if key.hash in file_key_hashes:
                    mistakes.append((name, f"its key {key.name} is in a policy file too, so it works for neither"))

        corrected, warnings = correct_unsafe_policies(config.settings, policies)
        problems = [
            StandingProblem(Problem(f"the managed tenant {name}", None, message), name)
            for name, message in mistakes[:_MAX_PROBLEMS]
        ]
        return replace(
            config,
            former_tenants=frozenset(former_tenants),
            policies=corrected,
            warnings=(*config.warnings, *warnings),
            problems=(*config.problems, *problems),
        )


def _resolve(record: TenantRecord, config: Config) -> _Resolved:
    """Work out a record's policy. The settings may have changed since it was checked.

    A tenant whose profile or own account is gone is refused, rather than served with other walls or on the operator's.
    """
    settings = config.settings
    try:
        policy = policy_in_effect(record, config.sources.profiles, keyring_of(settings))
    except (ValueError, TypeError, KeyError, AttributeError) as error:  # The last three are from a damaged record.
        return _Resolved(record, _refusing_policy(record), [f"{error}; {_REFUSED}"])
    mistakes = []
    for keys, message in policy_mistakes(policy, settings):
        text = f"{format_key_path(keys)}: {message}"
        if keys[0] not in ("models", "limits"):  # Those close only the model that they concern.
            return _Resolved(record, _refusing_policy(record), [f"{text}; {_REFUSED}"])
        mistakes.append(text)
    return _Resolved(record, policy, mistakes)


def _refusing_policy(record: TenantRecord) -> ManagedPolicy:
    keys = api_keys_of(record)
    return ManagedPolicy(tenant=record.tenant, incarnation=record.incarnation, enabled=False, models=(), api_keys=keys)
