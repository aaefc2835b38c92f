"""The keys of the prefix cache: a SHA-256 chain over a prompt's pages that starts from the salt."""

import hashlib
import secrets
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from cachewall_backend.memory.layout import PAGE_TOKENS


class Partition(NamedTuple):
    """A set of requests that may share cached prefixes."""

    root: bytes  # the first link of its hash chains
    cacheable: bool  # whether a later request can name it, and so whether its pages are worth keeping


def partition_for(salt: str | None, *, share_unsalted: bool) -> Partition:
    """Return the partition of a request's `cache_salt`. Without a salt it is a new one, unless `share_unsalted`."""
    if salt:
        return Partition(hashlib.sha256(b"salt\0" + salt.encode()).digest(), cacheable=True)
    if share_unsalted:
        return Partition(hashlib.sha256(b"unsalted\0").digest(), cacheable=True)
    return Partition(secrets.token_bytes(32), cacheable=False)


class PrefixChain:
    """Computes the digest of each full page of a token list that only grows, and remembers it."""

    def __init__(self, root: bytes) -> None:
        self._links = [root]

    def digests(self, tokens: Sequence[int], pages: int) -> list[bytes]:
        """Return the digests of the first `pages` pages of `tokens`."""
        for index in range(len(self._links) - 1, pages):
            block = array("I", tokens[index * PAGE_TOKENS : (index + 1) * PAGE_TOKENS]).tobytes()
            self._links.append(hashlib.sha256(b"page\0" + self._links[-1] + block).digest())
        return self._links[1 : pages + 1]
