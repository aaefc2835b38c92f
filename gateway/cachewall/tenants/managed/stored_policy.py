"""Converts between a policy as an operator writes it, as a tenant's record holds it, and as it takes effect.

A record holds only what was written, so a change to a profile reaches managed tenants as it reaches files.
"""

from collections.abc import Mapping
from dataclasses import asdict, fields
from decimal import Decimal
from typing import Any

import msgspec

from cachewall.config.document import Document
from cachewall.config.policy import ApiKey, Credential, ManagedPolicy, Policy, Profile, ReplicaConfig
from cachewall.config.problems import ConfigError, quoted
from cachewall.config.profiles import SECTIONS, WrittenPolicy
from cachewall.dialects.json_values import Json
from cachewall.state.tenant_records import TenantRecord
from cachewall.tenants.managed.credentials import decrypt_key, encrypt_key
from cachewall.walls.keyring import Keyring

STORED_KEY = "(stored)"  # is shown in place of a credential's key. Given back, it keeps that key.

_PROFILE_KEYS = frozenset(field.name for field in fields(Profile))
_STORED_KEYS = _PROFILE_KEYS | {"enabled", "credentials"}


def with_policy(record: TenantRecord, written: WrittenPolicy, document: Document, keyring: Keyring) -> TenantRecord:
    """Return a record with a new policy in place of its own. Raises `ConfigError`."""
    policy: Json = {}
    for name in vars(Profile()):  # in one order, however it was written
        if name in written.values:
            value = written.values[name]
            policy[name] = dict(sorted(value)) if name in SECTIONS else value
    if not written.values["enabled"]:
        policy["enabled"] = False

    secrets = {}
    for upstream, credential in written.values["credentials"].items():
        stored = _plain_json(_credential_without_key(credential))
        policy.setdefault("credentials", {})[upstream] = stored
        key = credential.api_key
        if key is not None and key.value == STORED_KEY:
            try:
                _check_same_servers(record, upstream, stored)
                key = decrypt_key(record, upstream, keyring)
            except ValueError as error:
                raise ConfigError(document.problem(("credentials", upstream, "api_key"), str(error))) from None
        if key is not None:
            secrets[upstream] = encrypt_key(key, record, upstream, keyring)
    return msgspec.structs.replace(record, policy=_plain_json(policy), secrets=secrets)


def policy_in_effect(record: TenantRecord, profiles: Mapping[str, Profile], keyring: Keyring) -> ManagedPolicy:
    """Apply a record's profile, and decrypt its credentials. Raises `ValueError` if either cannot be done.

    It does not check the values again, which is what lets a gateway start quickly with many tenants.
    """
    written = record.policy
    profile_name = written.get("profile", "standard")
    if profile_name not in profiles:
        raise ValueError(f"there is no profile {quoted(profile_name)}")
    inherited = vars(profiles[profile_name])
    values = inherited | written
    has_unknown_key = not written.keys() <= _STORED_KEYS
    for key in SECTIONS.keys() & written.keys():
        values[key] = vars(inherited[key]) | written[key]
        has_unknown_key |= len(values[key]) > len(vars(inherited[key]))
    if has_unknown_key:
        raise ValueError("its policy has a setting of a later release; upgrade cachewall")

    credentials = {}
    for upstream, stored in written.get("credentials", {}).items():
        credentials[upstream] = Credential(
            api_key=decrypt_key(record, upstream, keyring) if upstream in record.secrets else None,
            urls=msgspec.convert(stored["urls"], tuple[ReplicaConfig, ...]),
            dedicated=stored["dedicated"],
        )
    return ManagedPolicy(
        **vars(msgspec.convert(values, Profile)),
        tenant=record.tenant,
        incarnation=record.incarnation,
        enabled=record.enabled,
        api_keys=api_keys_of(record),
        credentials=credentials,
    )


def api_keys_of(record: TenantRecord) -> tuple[ApiKey, ...]:
    """Return a record's keys as a policy has them."""
    return tuple(ApiKey(key.hash, key.name, key.expires) for key in record.keys)


def shown_policy(record: TenantRecord) -> Json:
    """Return a managed tenant's policy as it was written, with `STORED_KEY` for the key of each credential."""
    policy = {"tenant": record.tenant, "enabled": record.enabled, **record.policy}
    if "credentials" in policy:
        policy["credentials"] = {
            upstream: _with_placeholder(stored, has_key=upstream in record.secrets)
            for upstream, stored in record.policy["credentials"].items()
        }
    return policy


def shown_file_policy(policy: Policy) -> Json:
    """Return the policy of a tenant that has a file, in the same form, with all that it inherits."""
    values = asdict(policy)
    shown = {"tenant": policy.tenant, "enabled": policy.enabled}
    shown |= {key: value for key, value in values.items() if key in _PROFILE_KEYS}
    shown["credentials"] = {
        upstream: _with_placeholder(_credential_without_key(credential), has_key=credential.api_key is not None)
        for upstream, credential in policy.credentials.items()
    }
    return _plain_json(shown)


def describe_change(old: TenantRecord, new: TenantRecord) -> str:
    """Say for the log which settings differ, and what they are now. Of credentials it says only that they differ."""
    before = _flattened(old.policy)
    after = _flattened(new.policy)
    changes = [f"{key} removed" for key in before if key not in after]
    for key, value in after.items():
        is_same = key in before and before[key] == value
        if key.startswith("credentials."):
            upstream = key.removeprefix("credentials.")
            if not is_same or old.secrets.get(upstream) != new.secrets.get(upstream):
                changes.append(f"{key} set")
        elif not is_same:
            changes.append(f"{key}: {msgspec.json.encode(value).decode()}")
    return "; ".join(changes)


def _check_same_servers(record: TenantRecord, upstream: str, credential: Json) -> None:
    """Refuse to send a stored key to other servers than those that it was given for, since that would reveal it."""
    if upstream not in record.secrets:
        raise ValueError("no key is stored; give the key itself")
    stored_urls = msgspec.convert(record.policy["credentials"][upstream]["urls"], tuple[ReplicaConfig, ...])
    if stored_urls != msgspec.convert(credential["urls"], tuple[ReplicaConfig, ...]):
        raise ValueError("the `urls` have changed, so give the key itself again")


def _credential_without_key(credential: Credential) -> Json:
    return {"urls": credential.urls, "dedicated": credential.dedicated}


def _with_placeholder(credential: Json, *, has_key: bool) -> Json:
    return {"api_key": STORED_KEY, **credential} if has_key else credential


def _plain_json(value: Json) -> Json:
    """Return a value as it will be read back from JSON: with lists for tuples, and numbers for amounts."""

    def plain(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: plain(each) for key, each in item.items()}
        if isinstance(item, tuple | list):
            return [plain(each) for each in item]
        if isinstance(item, Decimal):
            return int(item) if item == item.to_integral_value() else float(item)
        return item

    return {key: plain(item) for key, item in msgspec.to_builtins(value, builtin_types=(Decimal,)).items()}


def _flattened(policy: Json) -> Json:
    flat: Json = {}
    for key, value in policy.items():
        if isinstance(value, dict):
            flat |= {f"{key}.{inner_key}": inner_value for inner_key, inner_value in value.items()}
        else:
            flat[key] = value
    return flat
