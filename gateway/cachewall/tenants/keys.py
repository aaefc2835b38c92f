"""Makes and hashes API keys. Only the hashes are stored."""

import hashlib
import secrets


def new_key() -> str:
    """Make a random API key."""
    return "cw_" + secrets.token_urlsafe(32)


def hash_key(key: str) -> str:
    """Hash a key as a policy lists it. A key has 256 random bits, so one round of SHA-256 is enough."""
    return "sha256:" + hashlib.sha256(key.encode()).hexdigest()
