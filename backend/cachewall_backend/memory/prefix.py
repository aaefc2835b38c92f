"""The keys of the prefix cache: a SHA-256 chain over a prompt's pages that starts from the salt."""

import hashlib
import secrets
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from cachewall_backend.memory.layout import PAGE_TOKENS, PublicPages


class Partition(NamedTuple):
    """A set of requests that may share cached prefixes."""

    root: bytes  # the first link of its hash chains
    cacheable: bool  # whether a later request can name it, and so whether its pages are worth keeping
    public: PublicPages = PublicPages()  # of one request: the pages that it shares with other partitions


def partition_for(salt: str | None, *, share_unsalted: bool) -> Partition:
    """Return the partition of a request's `cache_salt`. Without a salt it is a new one, unless `share_unsalted`."""
    if salt:
        return Partition(hashlib.sha256(b"salt\0" + salt.encode()).digest(), cacheable=True)
    if share_unsalted:
        return Partition(hashlib.sha256(b"unsalted\0").digest(), cacheable=True)
    return Partition(secrets.token_bytes(32), cacheable=False)


def public_pages_for(salt: str, public_tokens: int) -> PublicPages:
    """Return the pages that so many public tokens fill. No `cache_salt` can name their partition."""
    return PublicPages(hashlib.sha256(b"public\0" + salt.encode()).digest(), public_tokens // PAGE_TOKENS)


class PrefixChain:
    """Computes the digest of each full page of a token list that only grows, and remembers it."""

    def __init__(self, partition: Partition) -> None:
        self._partition = partition
        self._digests: list[bytes] = []

    def digests(self, tokens: Sequence[int], pages: int) -> list[bytes]:
        """Return the digests of the first `pages` pages of `tokens`."""
        for index in range(len(self._digests), pages):
            block = array("I", tokens[index * PAGE_TOKENS : (index + 1) * PAGE_TOKENS]).tobytes()
            self._digests.append(hashlib.sha256(b"page\0" + self._link_before(index) + block).digest())
        return self._digests[:pages]

    def _link_before(self, index: int) -> bytes:
        """Return what a page's digest follows on from. The salt enters the chain where the public pages end."""
        root, _, public = self._partition
        if index == 0:
            return public.partition if public.pages else root
        if index == public.pages:
            return hashlib.sha256(b"private\0" + root + self._digests[-1]).digest()
        return self._digests[-1]
