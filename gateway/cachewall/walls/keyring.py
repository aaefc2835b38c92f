"""Deriving keys, salts and tags from the gateway's secret."""

import hmac


class Keyring:
    """The gateway's secret, and the earlier secrets whose canaries and ids are still recognised."""

    def __init__(self, secret: str, *previous: str) -> None:
        self._key = secret.encode()
        self.all: tuple[Keyring, ...] = (self, *map(Keyring, previous))  # a keyring for each secret, the current first

    def derive(self, purpose: str, *parts: str) -> bytes:
        """Return an HMAC of the parts. Each is prefixed with its length, so that no two lists give the same message."""
        message = b""
        for part in (purpose, *parts):
            encoded = part.encode(errors="surrogatepass")
            message += len(encoded).to_bytes(4) + encoded
        return hmac.new(self._key, message, "sha256").digest()  # `hmac.digest` would give the interpreter up.
