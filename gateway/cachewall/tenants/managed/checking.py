"""Reads a managed tenant's new policy, and checks it against the configuration in force. Everything here blocks."""

from dataclasses import replace
from typing import NamedTuple

from cachewall.config.accounts import find_timing_conflicts
from cachewall.config.document import Document
from cachewall.config.load import Config
from cachewall.config.nodes import Node
from cachewall.config.policy import Policy
from cachewall.config.problems import ConfigError, Problem
from cachewall.config.profiles import WrittenPolicy, apply_profile, read_written_policy
from cachewall.config.validation import policy_mistakes


class ProposedPolicy(NamedTuple):
    """A policy that could be read, and the ways in which it does not fit the settings."""

    written: WrittenPolicy
    policy: Policy  # with its profile applied
    problems: list[Problem]


def read_managed_policy(document: Document, tenant: str, config: Config) -> ProposedPolicy:
    """Read a policy that has no `api_keys`, and that need not name its tenant. Raises `ConfigError`."""
    entries = document.root.value
    if isinstance(entries, dict):
        if "api_keys" in entries:
            message = "is not part of a managed policy; add a key with POST .../keys or `cachewall key add`"
            raise ConfigError(document.problem(("api_keys",), message))
        root = Node({"tenant": Node(tenant, document.root.line), **entries}, document.root.line)
        document = replace(document, root=root)
    profiles = config.sources.profiles
    written = read_written_policy(document, profiles)
    if written.values["tenant"] != tenant:
        raise ConfigError(document.problem(("tenant",), f"must be {tenant!r}, or be left out"))
    policy = apply_profile(written, profiles[written.profile_name])
    problems = [document.problem(*mistake) for mistake in policy_mistakes(policy, config.settings)]
    return ProposedPolicy(written, policy, problems)


def check_timing(document: Document, policy: Policy, config: Config) -> None:
    """Raise `ConfigError` if a policy would put `timing: off` and `timing: always` on one account."""
    if policy.timing == "auto":
        return
    tenant = policy.tenant
    conflicts = find_timing_conflicts(config.settings, {**config.policies, tenant: policy})
    if tenant in conflicts:
        message = f"cannot be off: it shares an account with {conflicts[tenant]}, which has `timing: always`"
        raise ConfigError(document.problem(("timing",), message))
    for never_held, always_held in conflicts.items():
        if always_held == tenant:
            message = f"cannot be always: it shares an account with {never_held}, which has `timing: off`"
            raise ConfigError(document.problem(("timing",), message))
