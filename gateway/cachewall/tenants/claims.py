"""Reads the audience, the tenant and the subject of a verified token, in the shapes that common issuers give them."""

from collections.abc import Container, Mapping
from fnmatch import fnmatchcase
from typing import Any

from cachewall.config.settings import Issuer
from cachewall.config.values import is_name

Claims = Mapping[str, Any]

# The first of these that a token has says whom it is for. Cognito's access tokens have no `aud`, nor have Clerk's.
_AUDIENCE_CLAIMS = ("aud", "client_id", "azp")


class ClaimError(Exception):
    """A claim does not pass. The message says why, and holds nothing of the token's."""


def check_audience(claims: Claims, issuer: Issuer) -> None:
    """Raise `ClaimError` unless the token is meant for one of the issuer's audiences."""
    for claim in _AUDIENCE_CLAIMS:
        if claim in claims:
            if any(_as_text(value) in issuer.audience for value in _as_list(claims[claim])):
                return
            if claim == "aud":
                raise ClaimError("its `aud` has no value that `audience` lists")
            raise ClaimError(f"it has no `aud`, and its `{claim}` is not a value that `audience` lists")
    raise ClaimError("it has no `aud`, `client_id` or `azp` to compare with `audience`")


def subject_of(claims: Claims) -> str | None:
    """Return the user that the token is for, if it names one. Raises `ClaimError`."""
    if "sub" not in claims:
        return None
    subject = _as_text(claims["sub"])
    if subject is None:
        raise ClaimError("its `sub` is neither a string nor a whole number")
    return subject or None


def tenant_of(claims: Claims, issuer: Issuer, known_tenants: Container[str]) -> str:
    """Return the one tenant that the token names. Raises `ClaimError` unless the issuer may name it and it has a
    policy, its own or the default.

    A claim of groups may have other names beside it, which neither have a policy nor match the issuer's `tenants`.
    """
    names = _names_at(claims, issuer.tenant_claim)
    tenants = [name for name in names if name in known_tenants or may_name(issuer, name)]
    if len(tenants) > 1:
        raise ClaimError("its `tenant_claim` names more than one tenant")
    if not tenants or not may_name(issuer, tenants[0]):
        raise ClaimError("its `tenant_claim` names no tenant that the issuer's `tenants` allows")
    if not is_name(tenants[0]):
        raise ClaimError("its `tenant_claim` is not a tenant's name: up to 128 letters, digits and . _ @ + -")
    if tenants[0] not in known_tenants and issuer.default_profile is None:
        raise ClaimError("its `tenant_claim` names a tenant that has no policy")
    return tenants[0]


def may_name(issuer: Issuer, tenant: str) -> bool:
    """Return whether the issuer's `tenants` allow this one."""
    return any(fnmatchcase(tenant, pattern) for pattern in issuer.tenants)


def _names_at(claims: Claims, path: tuple[str, ...]) -> set[str]:
    """Return the names at the end of a path of keys. Where the path meets a list, it goes on in each element."""
    values: list[Any] = [claims]
    for key in path:
        if not all(isinstance(value, dict) and key in value for value in values):
            raise ClaimError("it has no claim at the path `tenant_claim`")
        values = [element for value in values for element in _as_list(value[key])]
    names = set()
    for value in values:
        names.update(_names_in(value))
    return names


def _names_in(value: object) -> list[str]:
    """Return the name that a value is, or the names that are an object's keys, as with Keycloak's organizations."""
    name = _as_text(value)
    if name is not None:
        return [name.removeprefix("/")]  # Keycloak gives a group by its path.
    # The key of `{"id": "acme"}` is a field's name, and `{"acme": false}` grants nothing.
    if isinstance(value, dict) and all(isinstance(entry, dict | list) or entry is True for entry in value.values()):
        return list(value)
    raise ClaimError("the claim at the path `tenant_claim` is not a name, a list of names or an object keyed by name")


def _as_list(value: object) -> list[Any]:
    if isinstance(value, list):
        return value
    return [value]


def _as_text(value: object) -> str | None:
    if type(value) in (str, int):  # not `isinstance`, which would let a boolean pass
        return str(value)
    return None
