"""The ownership wall: a tenant can name only what was made for it.

An upstream's id goes out sealed: encrypted, since it may encode a time, and authenticated for one tenant. The seal
holds where the object lives, so no state is kept. After the upstream's own prefix, in URL-safe base64:
a version byte, then AES-SIV of the account (4 bytes), the replica (4), the model (4), the arrival
time (5) and the upstream's id.
"""

import base64
import re
from functools import lru_cache
from hashlib import sha256
from typing import NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from cachewall.walls.keyring import Keyring
from cachewall_wire.errors import ApiError

_VERSION = b"\x01"
_PREFIX = re.compile(r"[a-z]{1,16}(?=[_-])")
_SEALED = re.compile(r"[a-z]{1,16}_([A-Za-z0-9_-]{44,2048})")

Place = bytes


class Opened(NamedTuple):
    upstream_id: str
    place: Place
    model_tag: bytes
    created: int


class ElsewhereError(ApiError):
    """The id is the tenant's own, and another account or replica made it."""

    def __init__(self, place: Place) -> None:
        super().__init__("not_found", not_found().message)
        self.place = place


def account_of(upstream: str, owner: str | None) -> bytes:
    return sha256(f"{owner is not None:d}{upstream}".encode()).digest()[:4]


def place_of(account: bytes, replica: str) -> Place:
    return account + sha256(replica.encode()).digest()[:4]


def model_tag(model: str) -> bytes:
    return sha256(model.encode()).digest()[:4]


def not_found(param: str | None = None) -> ApiError:
    """The same answer for another tenant's object as for one that does not exist."""
    return ApiError("not_found", "There is no such response or item.", param=param)


class Sealer(NamedTuple):
    keyring: Keyring
    tenant: str

    def seal(self, upstream_id: str, place: Place, model: str, created: int) -> str:
        """The same id always gets the same seal, so that a stream's events agree."""
        plain = place + model_tag(model) + created.to_bytes(5) + upstream_id.encode()
        sealed = _VERSION + _cipher(self.keyring).encrypt(plain, [self.tenant.encode()])
        prefix = _PREFIX.match(upstream_id)
        return f"{prefix[0] if prefix else 'id'}_{_text(sealed)}"

    def open(self, text: str) -> Opened | None:
        if not (match := _SEALED.fullmatch(text)) or len(match[1]) % 4 == 1:
            return None
        sealed = base64.urlsafe_b64decode(match[1] + "==")
        if sealed[:1] != _VERSION or _text(sealed) != match[1]:
            return None
        for key in self.keyring.all:
            try:
                plain = _cipher(key).decrypt(sealed[1:], [self.tenant.encode()])
            except InvalidTag:
                continue
            return Opened(plain[17:].decode(), plain[:8], plain[8:12], int.from_bytes(plain[12:17]))
        return None


def _text(sealed: bytes) -> str:
    return base64.urlsafe_b64encode(sealed).rstrip(b"=").decode()


@lru_cache(maxsize=64)
def _cipher(keyring: Keyring) -> AESSIV:
    return AESSIV(keyring.derive("ids/1"))
