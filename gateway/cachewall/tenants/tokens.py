"""Verifies a JWT, and reads its tenant and subject."""

from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import jwt

from cachewall.config.settings import Issuer
from cachewall.tenants.jwks import Jwk, KeySets

_Claims = dict[str, Any]


class TokenError(Exception):
    """A token is refused. The message is for its sender."""


class Identity(NamedTuple):
    """What a verified token says of its bearer."""

    tenant: str | None  # None if the token names no tenant that its issuer may name
    subject: tuple[str, str] | None  # the issuer and the `sub` claim
    expires: float  # with the issuer's leeway


async def verify(token: str, issuers: tuple[Issuer, ...], key_sets: KeySets) -> Identity:
    """Check a token's signature and claims, and return whose it is. Raises `TokenError`.

    The token chooses only among its issuer's own algorithms and published keys; it never supplies either.
    """
    try:
        unverified = jwt.decode_complete(token, options={"verify_signature": False})
    except (jwt.PyJWTError, RecursionError):
        raise TokenError("The token cannot be read.") from None
    algorithm = unverified["header"].get("alg")
    key_id = unverified["header"].get("kid")
    claimed_issuer = unverified["payload"].get("iss")

    for issuer in issuers:
        if issuer.issuer != claimed_issuer or algorithm not in issuer.algorithms:
            continue
        for key in await key_sets.keys(issuer, key_id):
            if "alg" in key and key["alg"] != algorithm:
                continue
            claims = _verified_claims(token, key, algorithm, issuer)
            if claims is not None:
                return _identity_of(claims, issuer)
    raise TokenError("The token is not valid: check its issuer, audience, algorithm and key.")


def _verified_claims(token: str, key: Jwk, algorithm: str, issuer: Issuer) -> _Claims | None:
    """Return the token's claims if it is valid under this key. One that the key signed and that has expired raises."""
    try:
        return jwt.decode(
            token,
            jwt.PyJWK(key, algorithm).key,
            algorithms=[algorithm],
            audience=issuer.audience,
            issuer=issuer.issuer,
            leeway=issuer.leeway_seconds,
            options={"require": ["exp", "iss", "aud"]},
        )
    except jwt.ExpiredSignatureError:
        raise TokenError("The token has expired.") from None
    except (jwt.PyJWTError, TypeError, ValueError, OverflowError):
        return None


def _identity_of(claims: _Claims, issuer: Issuer) -> Identity:
    subject = None
    if claims.get("sub"):
        subject = (issuer.issuer, claims["sub"])
    expires = int(claims["exp"]) + issuer.leeway_seconds
    return Identity(_allowed_tenant(claims, issuer), subject, expires)


def _allowed_tenant(claims: _Claims, issuer: Issuer) -> str | None:
    """Return the tenant that the claims name, if the issuer may name it."""
    value: Any = claims
    for key in issuer.tenant_claim:
        if not isinstance(value, dict):
            return None
        value = value.get(key)
    if type(value) not in (str, int):  # not `isinstance`, which would let a boolean pass
        return None
    tenant = str(value)
    if any(fnmatchcase(tenant, pattern) for pattern in issuer.tenants):
        return tenant
    return None
