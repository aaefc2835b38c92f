"""Handing one upstream's reasoning to a client, in a field that the client will send back.

An upstream refuses a signature that it did not issue, and may refuse a call that comes back without its own. So the
reasoning goes out sealed: encrypted, and authenticated for one tenant and one account. No state is kept. A seal is
`PREFIX` and then, in URL-safe base64, the AES-SIV of the JSON `[form, state]`.
"""

import base64
from functools import lru_cache
from typing import NamedTuple

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from cachewall.dialects.json_values import Json
from cachewall.walls.keyring import Keyring
from cachewall_wire.large_json.decode import decode_json
from cachewall_wire.large_json.encode import encode_json
from cachewall_wire.long_job import checkpoint

PREFIX = "cachewall-reasoning-1."
EMPTY_SEAL = PREFIX + "empty"  # It opens for no upstream.

_PREFIX_BYTES = PREFIX.encode()
_SEARCH_BYTES = 1024 * 1024
_MAX_STATE_BYTES = 2 * 1024 * 1024
_MAX_SEAL_CHARACTERS = 2 * _MAX_STATE_BYTES
_DECODER = msgspec.json.Decoder(tuple[str, Json])


def is_sealed(value: object) -> bool:
    """Return whether a signature is of the gateway's making, for whichever tenant and upstream."""
    return isinstance(value, str) and value.startswith(PREFIX)


def mentions_seal(body: bytes) -> bool:
    """Return whether a request's JSON may hold a seal. That is much quicker to find than where it is."""
    for start in range(0, len(body), _SEARCH_BYTES):
        checkpoint()
        if body.find(_PREFIX_BYTES, start, start + _SEARCH_BYTES + len(_PREFIX_BYTES)) >= 0:
            return True
    return False


class ReasoningSeal(NamedTuple):
    """Seals and opens the reasoning of one tenant on one account. A `form` says how a state is to be read."""

    keyring: Keyring
    tenant: str
    account: bytes

    def seal(self, form: str, state: Json) -> str:
        """Return the seal of a state, which is the same each time. One that is too large is sealed as lost."""
        plaintext = encode_json([form, state])
        if len(plaintext) > _MAX_STATE_BYTES:
            plaintext = encode_json(["too large", {}])
        ciphertext = _cipher(self.keyring).encrypt(plaintext, [self.tenant.encode(), self.account])
        return PREFIX + base64.urlsafe_b64encode(ciphertext).decode()

    def open(self, sealed: object, form: str) -> Json | None:
        """Return the state, or None unless it was sealed in this form, for this tenant and this account."""
        if not isinstance(sealed, str) or not is_sealed(sealed) or len(sealed) > _MAX_SEAL_CHARACTERS:
            return None
        for keyring in self.keyring.all:
            try:
                ciphertext = base64.urlsafe_b64decode(sealed.removeprefix(PREFIX))
                plaintext = _cipher(keyring).decrypt(ciphertext, [self.tenant.encode(), self.account])
                sealed_form, state = decode_json(plaintext, _DECODER)
            except (ValueError, InvalidTag, RecursionError):
                continue
            return state if sealed_form == form else None
        return None


@lru_cache(maxsize=64)
def _cipher(keyring: Keyring) -> AESSIV:
    return AESSIV(keyring.derive("reasoning/1"))
