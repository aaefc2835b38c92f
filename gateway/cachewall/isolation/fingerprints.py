"""Short digests that tie a stored proof or calibration to the account and the engine that it was made on.

They are compared with stored ones, so a change to what goes into one ends every proof.
"""

from hashlib import sha256

from cachewall.upstreams.routes import Route

_KEY_DIGEST_CHARACTERS = 4  # too few to test a guessed key by


def account_fingerprint(route: Route) -> str:
    """Return a digest of the settings that say which account a route uses, and how it is called."""
    key_digest = None
    if route.api_key is not None:
        key_digest = _short_digest(route.api_key.value)
    upstream = route.upstream
    parts: list[object] = [upstream.kind, key_digest, upstream.entra, upstream.api_version, upstream.allow_fields]
    if route.fixed_headers:  # One may choose the project, or another server behind the same address.
        parts.append(_short_digest(repr(sorted(route.fixed_headers.items()))))
    if upstream.aws:
        parts.append(upstream.aws)
    if upstream.google:
        parts.append(_short_digest(upstream.google.file.text if upstream.google.file else ""))
    return digest(*parts)


def _short_digest(secret: str) -> str:
    return sha256(secret.encode()).hexdigest()[:_KEY_DIGEST_CHARACTERS]


def digest(*parts: object) -> str:
    """Return a short hash of the parts' `repr`."""
    return sha256(repr(parts).encode()).hexdigest()[:16]
