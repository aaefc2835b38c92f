"""Verifying a JWT, and reading its tenant and subject."""

from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import jwt

from cachewall.auth.jwks import KeySets
from cachewall.config.settings import Issuer


class TokenError(Exception):
    pass


class Identity(NamedTuple):
    tenant: str | None  # None if the token names none that its issuer may
    subject: tuple[str, str] | None
    expires: float


async def verify(token: str, issuers: tuple[Issuer, ...], key_sets: KeySets) -> Identity:
    """The token chooses only among its issuer's own algorithms and published keys; it never supplies either."""
    try:
        unverified = jwt.decode_complete(token, options={"verify_signature": False})
    except (jwt.PyJWTError, RecursionError):
        raise TokenError("The token cannot be read.") from None
    algorithm, kid = unverified["header"].get("alg"), unverified["header"].get("kid")
    for issuer in issuers:
        if issuer.issuer == unverified["payload"].get("iss") and algorithm in issuer.algorithms:
            for key in await key_sets.keys(issuer, kid):
                if key.get("alg", algorithm) == algorithm and (claims := _claims(token, key, algorithm, issuer)):
                    subject = (issuer.issuer, claims["sub"]) if claims.get("sub") else None
                    return Identity(_tenant(claims, issuer), subject, int(claims["exp"]) + issuer.leeway_seconds)
    raise TokenError("The token is not valid: check its issuer, audience, algorithm and key.")


def _claims(token: str, key: dict[str, Any], algorithm: str, issuer: Issuer) -> dict[str, Any] | None:
    with suppress(jwt.PyJWTError, TypeError, ValueError, OverflowError):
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
    return None


def _tenant(claims: dict[str, Any], issuer: Issuer) -> str | None:
    value: Any = claims
    for key in issuer.tenant_claim:
        value = value.get(key) if isinstance(value, dict) else None
    if type(value) not in (str, int) or not any(fnmatchcase(str(value), pattern) for pattern in issuer.tenants):
        return None
    return str(value)
