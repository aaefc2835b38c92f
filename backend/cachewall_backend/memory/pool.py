"""The books: which page is free, who holds the others, and which prefix a full one caches. No tensors, no clock."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from cachewall_backend.errors import InvariantError
from cachewall_backend.memory.layout import PageRef
from cachewall_backend.states import PAGE_MOVES, PageState, move


@dataclass(slots=True)
class _Page:
    index: int
    state: PageState = PageState.FREE
    generation: int = 0
    holders: int = 0
    digest: bytes | None = None
    users: tuple[str, ...] = ()  # the owners that have held it; its place in the cache is charged to the first
    cached_at: float = 0

    def become(self, state: PageState) -> None:
        self.state = move(PAGE_MOVES, self.state, state)


class PageCounts(NamedTuple):
    total: int
    free: int
    cached: int
    held: int


class PagePool:
    """Hands out pages by holder. It frees from its own record, never from a caller's block table."""

    def __init__(self, pages: int, zero: Callable[[Sequence[int]], None]) -> None:
        self.events: Counter[str] = Counter()
        self.now = 0.0  # as its user sets it
        self._zero = zero
        self._pages = [_Page(index) for index in range(pages)]
        self._free = self._pages[::-1]
        self._by_digest: dict[bytes, _Page] = {}
        self._cache: dict[str, OrderedDict[int, _Page]] = {}  # by owner, least recently used first
        self._cached = 0
        self._held: dict[Hashable, list[_Page]] = {}
        self._generation = 0

    def counts(self) -> PageCounts:
        total, free = len(self._pages), len(self._free)
        return PageCounts(total, free, self._cached, total - free - self._cached)

    @property
    def available(self) -> int:
        return len(self._free) + self._cached

    def available_to(self, owner: str) -> int:
        """Without evicting another owner's."""
        return len(self._free) + len(self._cache.get(owner, ()))

    def needed(self, digests: Sequence[bytes], pages: int) -> int:
        """How many of the available pages a block table would take."""
        return pages - sum(page.state is PageState.SHARED for page in self._match(digests))

    def acquire_prefix(self, holder: Hashable, digests: Sequence[bytes], owner: str = "") -> list[PageRef]:
        """Hold the longest cached run of `digests`, as the start of the holder's block table."""
        if holder in self._held:
            raise InvariantError("a prefix can only begin a block table")
        pages = self._held[holder] = self._match(digests)
        for page in pages:
            if page.state is PageState.CACHED:
                self._take_from_cache(page).become(PageState.SHARED)
            page.holders += 1
            page.users += (owner,) * (owner not in page.users)
        return [PageRef(page.index, page.generation) for page in pages]

    def allocate(self, holder: Hashable, pages: int, owner: str = "", *, own_first: bool = False) -> list[PageRef]:
        """Append blank pages to the holder's, evicting cached ones if need be."""
        if pages > self.available:
            raise InvariantError(f"{pages} pages were asked for and {self.available} are available")
        self._evict(pages - len(self._free), owner if own_first else None)
        fresh = [self._free.pop() for _ in range(pages)]
        for page in fresh:
            self._generation += 1
            page.become(PageState.PRIVATE)
            page.generation, page.holders, page.users = self._generation, 1, (owner,)
        self._held.setdefault(holder, []).extend(fresh)
        return [PageRef(page.index, page.generation) for page in fresh]

    def publish(self, holder: Hashable, position: int, digest: bytes) -> None:
        """Offer a page that has just been filled to the prefix cache. A duplicate stays private."""
        if twin := self._by_digest.get(digest):
            twin.users += tuple(user for user in self._held[holder][position].users if user not in twin.users)
            return
        page = self._held[holder][position]
        page.become(PageState.SHARED)
        page.digest = digest
        self._by_digest[digest] = page

    def release(self, holder: Hashable, *, keep_cached: bool) -> None:
        unwanted = []
        for page in reversed(self._held.pop(holder, [])):  # the tail first, so that it is evicted first
            page.holders -= 1
            if page.holders:
                continue
            if page.state is PageState.INCOMING:
                page.become(PageState.ABANDONED)
            elif keep_cached and page.digest is not None:
                page.become(PageState.CACHED)
                page.cached_at, self._cached = self.now, self._cached + 1
                self._cache.setdefault(page.users[0], OrderedDict())[page.index] = page
            else:
                unwanted.append(page)
        self._discard(unwanted)

    def begin_write(self, refs: Iterable[PageRef]) -> None:
        """Someone outside the engine's steps may now write to these. Only `end_write` lets them be freed."""
        for ref in refs:
            self._pages[ref.page].become(PageState.INCOMING)

    def end_write(self, refs: Iterable[PageRef]) -> None:
        pages = [self._pages[ref.page] for ref in refs]
        for page in pages:
            if page.holders:
                page.become(PageState.PRIVATE)
        self._discard([page for page in pages if not page.holders])

    def expire(self, lifetime_s: float) -> None:
        queues = [queue.values() for queue in self._cache.values()]
        old = [page for queue in queues for page in takewhile(lambda p: p.cached_at <= self.now - lifetime_s, queue)]
        self.events["expired_pages"] += len(old)
        self._discard([self._take_from_cache(page) for page in old])

    def erase(self, owner: str) -> None:
        """Take every page that the owner has used out of the cache. One that is held is zeroed when it is let go."""
        pages = [page for page in self._by_digest.values() if owner in page.users]
        for page in pages:
            self._unpublish(page)
        self._discard([self._take_from_cache(page) for page in pages if page.state is PageState.CACHED])

    def check_idle(self) -> None:
        """With no sequence running and no write in flight, every page must be free or cached."""
        states = Counter(page.state for page in self._pages)
        expected = Counter({PageState.FREE: len(self._free), PageState.CACHED: self._cached})
        if self._held or states != expected or len(self._by_digest) != self._cached:
            raise InvariantError(f"the pages do not add up: {self.counts()}")

    def _match(self, digests: Sequence[bytes]) -> list[_Page]:
        return [self._by_digest[digest] for digest in takewhile(self._by_digest.__contains__, digests)]

    def _evict(self, pages: int, first: str | None) -> None:
        """Always from the owner with the most in the cache, so that one cannot flush the others."""
        if pages <= 0:
            return
        largest = [(owner != first, -len(queue), owner) for owner, queue in self._cache.items()]
        heapq.heapify(largest)
        evicted = []
        for _ in range(pages):
            later, size, owner = heapq.heappop(largest)
            evicted.append(self._take_from_cache(next(iter(self._cache[owner].values()))))
            if size < -1:
                heapq.heappush(largest, (later, size + 1, owner))
        self._discard(evicted)

    def _take_from_cache(self, page: _Page) -> _Page:
        del (queue := self._cache[page.users[0]])[page.index]
        if not queue:
            del self._cache[page.users[0]]
        self._cached -= 1
        return page

    def _unpublish(self, page: _Page) -> None:
        if page.digest is not None:
            del self._by_digest[page.digest]
            page.digest = None

    def _discard(self, pages: list[_Page]) -> None:
        if not pages:
            return
        for page in pages:
            page.become(PageState.DIRTY)
            page.users = ()
            self._unpublish(page)
        self._zero([page.index for page in pages])
        self.events["zeroed_pages"] += len(pages)
        for page in pages:
            page.become(PageState.FREE)
        self._free.extend(pages)
