"""API keys. Only their hashes are stored; a key has 256 random bits, so one round of SHA-256 is enough."""

import hashlib
import secrets


def new_key() -> str:
    return "cw_" + secrets.token_urlsafe(32)


def hash_key(key: str) -> str:
    return "sha256:" + hashlib.sha256(key.encode()).hexdigest()
