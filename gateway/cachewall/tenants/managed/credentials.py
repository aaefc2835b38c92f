"""Encrypts the upstream keys of managed tenants with the gateway's secret."""

import base64

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from cachewall.config.policy import identity_of
from cachewall.config.values import Secret
from cachewall.state.tenant_records import TenantRecord
from cachewall.walls.keyring import Keyring


def encrypt_key(key: Secret, record: TenantRecord, upstream: str, keyring: Keyring) -> str:
    """Encrypt a tenant's key for an upstream. It decrypts for no other tenant or upstream."""
    ciphertext = _cipher(keyring).encrypt(key.value.encode(), _context(record, upstream))
    return base64.b64encode(ciphertext).decode()


def decrypt_key(record: TenantRecord, upstream: str, keyring: Keyring) -> Secret:
    """Return a tenant's key for an upstream. Raises `ValueError` unless a known secret has encrypted it."""
    ciphertext = base64.b64decode(record.secrets[upstream])
    for candidate in keyring.all:
        try:
            return Secret(_cipher(candidate).decrypt(ciphertext, _context(record, upstream)).decode())
        except InvalidTag:
            continue
    raise ValueError(f"its key for {upstream} was encrypted under another secret; add that to `previous_secrets`")


def _cipher(keyring: Keyring) -> AESSIV:
    return AESSIV(keyring.derive("credentials/1"))


def _context(record: TenantRecord, upstream: str) -> list[bytes]:
    return [identity_of(record.tenant, record.incarnation).encode(), upstream.encode()]
