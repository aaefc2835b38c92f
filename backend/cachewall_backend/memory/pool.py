"""The page allocator: which pages are free, who holds the others, and which prefix each full page caches.

It touches no tensor and reads no clock. A *holder* is a sequence. An *owner* is the tenant that a sequence belongs to.
A *public* page holds only text that the operator has declared public, and no tenant owns it.
"""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cachewall_backend.errors import InvariantError
from cachewall_backend.memory.layout import PageRef
from cachewall_backend.states import PAGE_TRANSITIONS, PageState, transition

_PUBLIC = "\ud800"  # stands for the owner of public pages; no request can name it, since it is not valid Unicode


@dataclass(slots=True)
class _Page:
    """The allocator's record of one page."""

    index: int
    state: PageState = PageState.FREE
    generation: int = 0
    ref_count: int = 0
    digest: bytes | None = None  # its key in the prefix cache
    owners: tuple[str, ...] = ()  # all that have held it; its place in the cache is charged to the first
    cached_at: float = 0

    def add_owner(self, owner: str) -> None:
        if owner not in self.owners and _PUBLIC not in self.owners:
            self.owners += (owner,)


class PageCounts(NamedTuple):
    """How many pages are in each use. The field names appear in `/stats` and `/metrics`."""

    total: int
    free: int
    cached: int
    held: int


class PagePool:
    """Allocates pages to holders, and keeps the full pages that they release as a prefix cache.

    It frees pages from its own records, never from a caller's block table. It calls `zero` on a page before reuse.
    """

    def __init__(self, pages: int, zero: Callable[[Sequence[int]], None]) -> None:
        self.events: Counter[str] = Counter()
        self.now = 0.0  # The engine sets it before each step.
        self._zero = zero
        self._pages = [_Page(index) for index in range(pages)]
        self._free = list(reversed(self._pages))  # taken from the end
        self._by_digest: dict[bytes, _Page] = {}
        self._cache: dict[str, OrderedDict[int, _Page]] = {}  # by owner, least recently used first
        self._cached_count = 0
        self._held: dict[Hashable, list[_Page]] = {}
        self._generation = 0
        self._pages_by_state = Counter({PageState.FREE: pages})  # from the transitions alone, to check the rest against

    def counts(self) -> PageCounts:
        """Count the pages by use."""
        total = len(self._pages)
        free = len(self._free)
        cached = self._cached_count
        return PageCounts(total=total, free=free, cached=cached, held=total - free - cached)

    @property
    def available(self) -> int:
        """The number of pages that are free or can be evicted."""
        return len(self._free) + self._cached_count

    def available_to(self, owner: str) -> int:
        """Return how many pages the owner could get without evicting another owner's."""
        return len(self._free) + len(self._cache.get(owner, ()))

    def pages_needed(self, digests: Sequence[bytes], table_pages: int) -> int:
        """Return how many of the available pages a block table of this size and prefix would take."""
        already_held = [page for page in self._longest_prefix(digests) if page.state is PageState.SHARED]
        return table_pages - len(already_held)

    def acquire_prefix(self, holder: Hashable, digests: Sequence[bytes], owner: str) -> list[PageRef]:
        """Hold the longest cached run of `digests`, as the start of the holder's block table."""
        if holder in self._held:
            raise InvariantError("a prefix can only begin a block table")
        pages = self._longest_prefix(digests)
        self._held[holder] = pages
        for page in pages:
            if page.state is PageState.CACHED:
                self._remove_from_cache(page)
                self._transition(page, PageState.SHARED)
            page.ref_count += 1
            page.add_owner(owner)
        return [PageRef(page.index, page.generation) for page in pages]

    def allocate(self, holder: Hashable, count: int, owner: str, *, evict_own_first: bool = False) -> list[PageRef]:
        """Append blank pages to the holder's, evicting cached ones if too few are free."""
        if count > self.available:
            raise InvariantError(f"{count} pages were asked for and {self.available} are available")
        if count > len(self._free):
            self._evict(count - len(self._free), first_owner=owner if evict_own_first else None)
        pages = [self._free.pop() for _ in range(count)]
        for page in pages:
            self._generation += 1
            self._transition(page, PageState.PRIVATE)
            page.generation = self._generation
            page.ref_count = 1
            page.owners = (owner,)
        self._held.setdefault(holder, []).extend(pages)
        return [PageRef(page.index, page.generation) for page in pages]

    def publish(self, holder: Hashable, table_index: int, digest: bytes, *, is_public: bool = False) -> None:
        """Offer a page that has just been filled to the prefix cache. A duplicate of a known page stays private."""
        page = self._held[holder][table_index]
        known_page = self._by_digest.get(digest)
        if known_page is not None:
            for owner in page.owners:
                known_page.add_owner(owner)
            return
        self._transition(page, PageState.SHARED)
        page.digest = digest
        if is_public:
            page.owners = (_PUBLIC,)
        self._by_digest[digest] = page

    def release(self, holder: Hashable, *, keep_cached: bool) -> None:
        """Release all of the holder's pages. Each one that nobody else holds is cached or freed."""
        to_free = []
        for page in reversed(self._held.pop(holder, [])):  # the tail first, so that it is evicted first
            page.ref_count -= 1
            if page.ref_count:
                continue
            if page.state is PageState.INCOMING:
                self._transition(page, PageState.ABANDONED)
            elif keep_cached and page.digest is not None:
                self._transition(page, PageState.CACHED)
                self._add_to_cache(page)
            else:
                to_free.append(page)
        self._zero_and_free(to_free)

    def begin_write(self, refs: Iterable[PageRef]) -> None:
        """Mark pages as being written from outside the engine's steps. They cannot be freed before `end_write`."""
        for ref in refs:
            self._transition(self._pages[ref.page], PageState.INCOMING)

    def end_write(self, refs: Iterable[PageRef]) -> None:
        """Mark the outside write as over, and free the pages that were released in the meantime."""
        abandoned = []
        for ref in refs:
            page = self._pages[ref.page]
            if page.ref_count:
                self._transition(page, PageState.PRIVATE)
            else:
                abandoned.append(page)
        self._zero_and_free(abandoned)

    def expire(self, lifetime_s: float) -> None:
        """Free the cached pages that have gone unused for `lifetime_s`."""
        expired = []
        for queue in self._cache.values():
            for page in queue.values():
                if page.cached_at > self.now - lifetime_s:
                    break
                expired.append(page)
        self.events["expired_pages"] += len(expired)
        for page in expired:
            self._remove_from_cache(page)
        self._zero_and_free(expired)

    def erase(self, owner: str) -> None:
        """Uncache every page that the owner has used, but for public ones. A held one is zeroed on its release."""
        pages = [page for page in self._by_digest.values() if owner in page.owners]
        unheld = []
        for page in pages:
            self._unpublish(page)
            if page.state is PageState.CACHED:
                self._remove_from_cache(page)
                unheld.append(page)
        self._zero_and_free(unheld)

    def check_idle(self) -> None:
        """Raise unless every page is free or cached, as it must be with no sequence running and no write in flight."""
        expected = Counter({PageState.FREE: len(self._free), PageState.CACHED: self._cached_count})
        if self._held or self._pages_by_state != expected or len(self._by_digest) != self._cached_count:
            raise InvariantError(f"the pages do not add up: {self.counts()}")

    def _transition(self, page: _Page, state: PageState) -> None:
        previous_state = page.state
        page.state = transition(PAGE_TRANSITIONS, previous_state, state)
        self._pages_by_state[previous_state] -= 1
        self._pages_by_state[state] += 1

    def _longest_prefix(self, digests: Sequence[bytes]) -> list[_Page]:
        pages = []
        for digest in digests:
            if digest not in self._by_digest:
                break
            pages.append(self._by_digest[digest])
        return pages

    def _evict(self, count: int, first_owner: str | None) -> None:
        """Free `count` cached pages, starting with those of `first_owner`.

        Each of the others comes from the owner with the most in the cache, so that one owner cannot flush the rest.
        """

        def priority(owner: str) -> tuple[bool, int, str]:
            return owner != first_owner, -len(self._cache[owner]), owner

        heap = [priority(owner) for owner in self._cache if owner != _PUBLIC]
        heapq.heapify(heap)
        evicted = []
        for _ in range(count):
            if not heap or self._public_goes_first(heap[0][-1], first_owner):
                evicted.append(self._take_least_recent(_PUBLIC))
                continue
            _, _, owner = heapq.heappop(heap)
            evicted.append(self._take_least_recent(owner))
            if owner in self._cache:
                heapq.heappush(heap, priority(owner))
        self._zero_and_free(evicted)

    def _public_goes_first(self, owner: str, first_owner: str | None) -> bool:
        """Return whether a public page is evicted ahead of this owner's.

        Public pages serve many owners, so being the most is not enough: they must also have gone unused for longer.
        """
        if owner == first_owner or len(self._cache.get(_PUBLIC, ())) <= len(self._cache[owner]):
            return False
        return self._least_recent(_PUBLIC).cached_at < self._least_recent(owner).cached_at

    def _least_recent(self, owner: str) -> _Page:
        return next(iter(self._cache[owner].values()))

    def _take_least_recent(self, owner: str) -> _Page:
        page = self._least_recent(owner)
        self._remove_from_cache(page)
        return page

    def _add_to_cache(self, page: _Page) -> None:
        page.cached_at = self.now
        queue = self._cache.setdefault(page.owners[0], OrderedDict())
        queue[page.index] = page
        self._cached_count += 1

    def _remove_from_cache(self, page: _Page) -> None:
        owner = page.owners[0]
        del self._cache[owner][page.index]
        if not self._cache[owner]:
            del self._cache[owner]
        self._cached_count -= 1

    def _unpublish(self, page: _Page) -> None:
        if page.digest is not None:
            del self._by_digest[page.digest]
            page.digest = None

    def _zero_and_free(self, pages: list[_Page]) -> None:
        if not pages:
            return
        for page in pages:
            self._transition(page, PageState.DIRTY)
            page.owners = ()
            self._unpublish(page)
        self._zero([page.index for page in pages])
        self.events["zeroed_pages"] += len(pages)
        for page in pages:
            self._transition(page, PageState.FREE)
        self._free.extend(pages)
