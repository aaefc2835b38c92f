"""The books: which page is free, who holds the others, and which prefix a full one caches. No tensors."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import count, takewhile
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
        self._zero = zero
        self._pages = [_Page(index) for index in range(pages)]
        self._free = self._pages[::-1]
        self._by_digest: dict[bytes, _Page] = {}
        self._evictable: OrderedDict[int, _Page] = OrderedDict()  # least recently used first
        self._held: dict[Hashable, list[_Page]] = {}
        self._generations = count(1)

    def counts(self) -> PageCounts:
        total, free, cached = len(self._pages), len(self._free), len(self._evictable)
        return PageCounts(total, free, cached, total - free - cached)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._evictable)

    def can_acquire(self, digests: Sequence[bytes], pages: int) -> bool:
        in_use = sum(page.state is PageState.SHARED for page in self._match(digests))
        return pages - in_use <= self.available

    def acquire_prefix(self, holder: Hashable, digests: Sequence[bytes]) -> list[PageRef]:
        """Hold the longest cached run of `digests`, as the start of the holder's block table."""
        if holder in self._held:
            raise InvariantError("a prefix can only begin a block table")
        pages = self._held[holder] = self._match(digests)
        for page in pages:
            if page.state is PageState.CACHED:
                del self._evictable[page.index]
                page.become(PageState.SHARED)
            page.holders += 1
        return [PageRef(page.index, page.generation) for page in pages]

    def allocate(self, holder: Hashable, pages: int) -> list[PageRef]:
        """Append blank pages to the holder's, evicting cached ones if need be."""
        if pages > self.available:
            raise InvariantError(f"{pages} pages were asked for and {self.available} are available")
        self._discard([self._evictable.popitem(last=False)[1] for _ in range(pages - len(self._free))])
        fresh = [self._free.pop() for _ in range(pages)]
        for page in fresh:
            page.become(PageState.PRIVATE)
            page.generation = next(self._generations)
            page.holders = 1
        self._held.setdefault(holder, []).extend(fresh)
        return [PageRef(page.index, page.generation) for page in fresh]

    def publish(self, holder: Hashable, position: int, digest: bytes) -> None:
        """Offer a page that has just been filled to the prefix cache. A duplicate stays private."""
        if digest not in self._by_digest:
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
            if keep_cached and page.state is PageState.SHARED:
                page.become(PageState.CACHED)
                self._evictable[page.index] = page
            else:
                unwanted.append(page)
        self._discard(unwanted)

    def check_idle(self) -> None:
        """With no sequence running, every page must be free or cached."""
        states = Counter(page.state for page in self._pages)
        expected = Counter({PageState.FREE: len(self._free), PageState.CACHED: len(self._evictable)})
        if self._held or states != expected or len(self._by_digest) != len(self._evictable):
            raise InvariantError(f"the pages do not add up: {self.counts()}")

    def _match(self, digests: Sequence[bytes]) -> list[_Page]:
        return [self._by_digest[digest] for digest in takewhile(self._by_digest.__contains__, digests)]

    def _discard(self, pages: list[_Page]) -> None:
        if not pages:
            return
        for page in pages:
            page.become(PageState.DIRTY)
            if page.digest is not None:
                del self._by_digest[page.digest]
                page.digest = None
        self._zero([page.index for page in pages])
        self.events["zeroed_pages"] += len(pages)
        for page in pages:
            page.become(PageState.FREE)
        self._free.extend(pages)
