"""The ownership wall: a tenant can name only what was made for it.

An upstream's id goes out sealed: encrypted, since it may encode a time, and authenticated for one tenant. The seal
holds where the object lives, so no state is kept. A sealed id is the upstream's own prefix, an underscore, and then in
URL-safe base64 a version byte and the AES-SIV of:

    account (4 bytes) | replica (4) | model (4) | arrival time (5) | the upstream's id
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
_UPSTREAM_PREFIX = re.compile(r"[a-z]{1,16}(?=[_-])")
_SEALED_ID = re.compile(r"[a-z]{1,16}_([A-Za-z0-9_-]{44,2048})")

_TAG_BYTES = 4
_TIME_BYTES = 5

# Where each field starts in the plaintext.
_MODEL_START = 2 * _TAG_BYTES
_TIME_START = _MODEL_START + _TAG_BYTES
_ID_START = _TIME_START + _TIME_BYTES

Origin = bytes  # where an object was made: an account's tag, and then a replica's


class UnsealedId(NamedTuple):
    """What a sealed id holds."""

    upstream_id: str
    origin: Origin
    model_tag: bytes
    created: int  # in Unix seconds

    def is_from(self, account: bytes) -> bool:
        """Return whether the object was made on the account that has this tag."""
        return self.origin.startswith(account)


class WrongReplicaError(ApiError):
    """The id is the tenant's own, but another account or replica made it."""

    def __init__(self, origin: Origin) -> None:
        super().__init__("not_found", not_found().message)
        self.origin = origin


class Sealer(NamedTuple):
    """Seals upstreams' ids for one tenant, and opens that tenant's sealed ids."""

    keyring: Keyring
    tenant: str

    def seal(self, upstream_id: str, origin: Origin, model: str, created: int) -> str:
        """Return the id that the tenant sees. The same id always gets the same seal, so a stream's events agree."""
        plaintext = origin + model_tag(model) + created.to_bytes(_TIME_BYTES) + upstream_id.encode()
        ciphertext = _cipher(self.keyring).encrypt(plaintext, [self.tenant.encode()])
        return f"{_prefix_of(upstream_id)}_{_base64(_VERSION + ciphertext)}"

    def open(self, sealed_id: str) -> UnsealedId | None:
        """Return what an id holds, or None unless it was sealed for this tenant under a secret that is still known."""
        ciphertext = _ciphertext_of(sealed_id)
        if ciphertext is None:
            return None
        for keyring in self.keyring.all:
            try:
                plaintext = _cipher(keyring).decrypt(ciphertext, [self.tenant.encode()])
            except InvalidTag:
                continue
            return UnsealedId(
                upstream_id=plaintext[_ID_START:].decode(),
                origin=plaintext[:_MODEL_START],
                model_tag=plaintext[_MODEL_START:_TIME_START],
                created=int.from_bytes(plaintext[_TIME_START:_ID_START]),
            )
        return None


def account_of(upstream: str, owner: str | None) -> bytes:
    """Return the tag of an upstream's shared account or, with an `owner`, of a tenant's own account there."""
    if owner is None:
        return _tag(f"0{upstream}")
    return _tag(f"1{upstream}")


def origin_of(account: bytes, replica: str) -> Origin:
    """Return what a seal records of the account and the replica that made an object."""
    return account + _tag(replica)


def model_tag(model: str) -> bytes:
    """Return what a seal records of the model that made an object."""
    return _tag(model)


def not_found(param: str | None = None) -> ApiError:
    """Return the error for an unknown id. It is the same for another tenant's object as for one that does not exist."""
    return ApiError("not_found", "There is no such response or item.", param=param)


def _tag(name: str) -> bytes:
    return sha256(name.encode()).digest()[:_TAG_BYTES]


def _prefix_of(upstream_id: str) -> str:
    match = _UPSTREAM_PREFIX.match(upstream_id)
    if match is None:
        return "id"
    return match[0]


def _ciphertext_of(sealed_id: str) -> bytes | None:
    """Return the encrypted part of an id, or None if the id is not written exactly as `seal` writes one."""
    match = _SEALED_ID.fullmatch(sealed_id)
    if match is None:
        return None
    encoded = match[1]
    if len(encoded) % 4 == 1:  # No base64 has that length.
        return None
    decoded = base64.urlsafe_b64decode(encoded + "==")
    if not decoded.startswith(_VERSION) or _base64(decoded) != encoded:
        return None
    return decoded.removeprefix(_VERSION)


def _base64(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


@lru_cache(maxsize=64)
def _cipher(keyring: Keyring) -> AESSIV:
    return AESSIV(keyring.derive("ids/1"))
