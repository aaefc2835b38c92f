"""Everything that derives from the gateway's secret."""

import hmac


class Keyring:
    def __init__(self, secret: str, *previous: str) -> None:
        self._key = secret.encode()
        self.all: tuple[Keyring, ...] = (self, *map(Keyring, previous))  # those that still verify

    def derive(self, purpose: str, *parts: str) -> bytes:
        """An HMAC over length-framed parts, so that no two lists of parts give the same message."""
        encoded = (part.encode(errors="surrogatepass") for part in (purpose, *parts))
        return hmac.digest(self._key, b"".join(len(part).to_bytes(4) + part for part in encoded), "sha256")
