"""Verifies a JWT, and finds whose it is."""

from collections.abc import Container
from typing import Any, NamedTuple

import jwt

from cachewall.config.settings import Issuer
from cachewall.tenants.claims import ClaimError, Claims, check_audience, subject_of, tenant_of
from cachewall.tenants.jwks import Jwk, KeySets
from cachewall_wire.errors import ApiError, detached

_NOT_VALID = "The token is not valid: check its issuer, audience, algorithm and key."


class TokenError(ApiError):
    """A token is refused. The message is for its sender, and the cause, which names the check, is for the log.

    Anyone can send a token, so a cause holds only the gateway's own words and the configuration's.
    """

    def __init__(self, reason: str, issuer: Issuer | None = None, message: str = _NOT_VALID) -> None:
        super().__init__("invalid_credential", message, headers={"www-authenticate": "Bearer"})
        self.cause = _cause(reason, issuer)


class Identity(NamedTuple):
    """What a verified token says of its bearer."""

    tenant: str
    subject: tuple[str, str] | None  # the issuer and the `sub` claim
    expires: float  # with the issuer's leeway
    issuer: Issuer


async def verify(token: str, issuers: tuple[Issuer, ...], key_sets: KeySets, tenants: Container[str]) -> Identity:
    """Check a token's signature and claims, and return whose it is. Raises `ApiError`.

    The token chooses only among its issuer's own algorithms and published keys; it never supplies either.
    """
    try:
        unverified = jwt.decode_complete(token, options={"verify_signature": False})
    except (jwt.PyJWTError, RecursionError):
        raise TokenError("it cannot be read as a JWT", message="The token cannot be read.") from None
    algorithm = unverified["header"].get("alg")
    key_id = unverified["header"].get("kid")

    # An issuer may be listed several times, as with one entry for each audience.
    refusals = []
    for issuer in _issuers_named(unverified["payload"].get("iss"), issuers):
        try:
            if algorithm not in issuer.algorithms:
                raise TokenError("its `alg` is not among the issuer's `algorithms`", issuer)
            claims = _verified_claims(token, await key_sets.keys(issuer, key_id), algorithm, issuer)
            return _identity_of(claims, issuer, tenants)
        except TokenError as error:
            refusals.append(detached(error))
    causes = dict.fromkeys(refusal.cause for refusal in refusals)
    raise refusals.pop().because("; ".join(causes))


def _issuers_named(name: object, issuers: tuple[Issuer, ...]) -> list[Issuer]:
    """Return the entries for a token's `iss`. Raises `TokenError` if there is none."""
    named = [issuer for issuer in issuers if issuer.issuer == name]
    if named:
        return named
    if not isinstance(name, str):
        raise TokenError("it has no `iss`")
    for issuer in issuers:
        if issuer.issuer.rstrip("/") == name.rstrip("/"):
            raise TokenError("its `iss` differs from this `issuer` by a slash at the end", issuer)
    raise TokenError("its `iss` is not among the `issuers`")


def _verified_claims(token: str, keys: list[Jwk], algorithm: str, issuer: Issuer) -> Claims:
    """Return the claims of a token that one of the keys has signed, and that is valid just now. Raises `TokenError`."""
    if not keys:
        raise TokenError("its `kid` is unknown: the issuer publishes no key with that id", issuer)
    reason = "its `alg` is not the algorithm of the issuer's key"
    for key in keys:
        if key.get("alg", algorithm) != algorithm:
            continue
        try:
            public_key = jwt.PyJWK(key, algorithm).key
        except (jwt.PyJWTError, TypeError, ValueError):
            continue
        claims = _claims_under(token, public_key, algorithm, issuer)
        if claims is not None:
            return claims
        reason = "its signature is wrong"
    raise TokenError(reason, issuer)


def _claims_under(token: str, public_key: Any, algorithm: str, issuer: Issuer) -> Claims | None:
    """Return the token's claims, or None if this key did not sign it. Raises `TokenError` if its times do not pass."""
    try:
        return jwt.decode(
            token,
            public_key,
            algorithms=[algorithm],
            issuer=issuer.issuer,
            leeway=issuer.leeway_seconds,
            # PyJWT takes only strings in these three. `_identity_of` checks the first two, and the third is not used.
            options={"require": ["exp", "iss"], "verify_aud": False, "verify_sub": False, "verify_jti": False},
        )
    except (jwt.InvalidSignatureError, jwt.InvalidKeyError):
        return None
    except jwt.ExpiredSignatureError:
        raise TokenError("it has expired (`exp`)", issuer, "The token has expired.") from None
    except jwt.ImmatureSignatureError:
        reason = "it is not valid yet (`nbf` or `iat`); check the clocks"
        raise TokenError(reason, issuer, "The token is not valid yet.") from None
    except jwt.MissingRequiredClaimError:
        raise TokenError("it has no `exp`", issuer, "The token must have an `exp`.") from None
    except (jwt.PyJWTError, TypeError, ValueError, OverflowError):
        raise TokenError("its `exp`, `nbf` or `iat` is not a number, or its header is malformed", issuer) from None


def _identity_of(claims: Claims, issuer: Issuer, tenants: Container[str]) -> Identity:
    try:
        check_audience(claims, issuer)
        subject = subject_of(claims)
    except ClaimError as error:
        raise TokenError(str(error), issuer) from None
    try:
        tenant = tenant_of(claims, issuer, tenants)
    except ClaimError as error:
        refusal = ApiError("forbidden", "The token does not name exactly one tenant that its issuer may use here.")
        raise refusal.because(_cause(str(error), issuer)) from None
    expires = int(claims["exp"]) + issuer.leeway_seconds
    if subject is None:
        return Identity(tenant, None, expires, issuer)
    return Identity(tenant, (issuer.issuer, subject), expires, issuer)


def _cause(reason: str, issuer: Issuer | None) -> str:
    if issuer is None:
        return f"a token was refused: {reason}"
    return f"a token for {issuer.issuer} was refused: {reason}"
