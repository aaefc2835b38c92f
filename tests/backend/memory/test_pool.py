import pytest

from cachewall_backend.errors import InvariantError
from cachewall_backend.memory.pool import PagePool
from cachewall_backend.memory.prefix import PrefixChain, partition_for
from cachewall_backend.states import PAGE_TRANSITIONS, SEQUENCE_TRANSITIONS, PageState, SequenceState, transition


def cache(pool, *digests):
    refs = pool.allocate("writer", len(digests), "a")
    for position, digest in enumerate(digests):
        pool.publish("writer", position, digest)
    pool.release("writer", keep_cached=True)
    return refs


def test_eviction_takes_the_tail_of_the_least_recently_used_prefix_and_zeroes_it():
    zeroed = []
    pool = PagePool(4, zeroed.extend)
    first, second = cache(pool, b"a1", b"a2"), cache(pool, b"b1", b"b2")
    assert pool.acquire_prefix("reader", [b"a1", b"a2", b"a3"], "a") == first
    pool.release("reader", keep_cached=True)
    [fresh] = pool.allocate("new", 1, "a")
    assert zeroed == [second[1].page] == [fresh.page]
    assert fresh.generation > second[1].generation
    assert pool.acquire_prefix("reader", [b"b1", b"b2"], "a") == second[:1]


def test_a_page_in_use_is_never_evicted_and_a_leak_is_noticed():
    pool = PagePool(2, list)
    cache(pool, b"1", b"2")
    for reader in "xy":
        pool.acquire_prefix(reader, [b"1", b"2"], "a")
    pool.release("x", keep_cached=False)
    with pytest.raises(InvariantError, match="0 are available"):
        pool.allocate("z", 1, "a")
    with pytest.raises(InvariantError, match="do not add up"):
        pool.check_idle()


@pytest.mark.parametrize("fault", ["lost from the free list", "left dirty", "left in the index"])
def test_the_idle_check_finds_a_page_that_no_holder_names(fault):
    pool = PagePool(3, list)
    cache(pool, b"1")
    pool.check_idle()
    if fault == "lost from the free list":
        pool._free.pop()
    elif fault == "left dirty":
        pool._transition(pool._by_digest[b"1"], PageState.DIRTY)
    else:
        pool._by_digest[b"2"] = pool._free[0]
    with pytest.raises(InvariantError, match="do not add up"):
        pool.check_idle()


def test_a_digest_depends_on_the_salt_and_on_every_earlier_token():
    def last_digest(salt, first_token=0, share=False):
        chain = PrefixChain(partition_for(salt, share_unsalted=share))
        return chain.digests([first_token, *range(31)], 2)[1]

    assert last_digest("a") == last_digest("a")
    assert last_digest(None, share=True) == last_digest("", share=True)
    others = [
        last_digest("b"),
        last_digest("a", 1),
        last_digest(None),
        last_digest(None),
        last_digest(None, share=True),
    ]
    assert len({last_digest("a"), *others}) == 6


def test_the_tables_allow_no_shortcut():
    assert SEQUENCE_TRANSITIONS[SequenceState.REJECTED] == set()
    assert [state for state, to in SEQUENCE_TRANSITIONS.items() if SequenceState.DECODE in to] == [
        SequenceState.PREFILL
    ]
    assert [state for state, to in PAGE_TRANSITIONS.items() if PageState.FREE in to] == [PageState.DIRTY]
    with pytest.raises(InvariantError):
        transition(SEQUENCE_TRANSITIONS, SequenceState.REJECTED, SequenceState.DECODE)


def cache_as(pool, owner, digests, *, now, is_public=False):
    pool.now = now
    pool.allocate("writer", len(digests), owner)
    for position, digest in enumerate(digests):
        pool.publish("writer", position, digest, is_public=is_public)
    pool.release("writer", keep_cached=True)


@pytest.mark.parametrize(("public_used_at", "evicted"), [(2, b"own"), (0, b"p3")])
def test_a_long_public_prefix_is_evicted_only_if_it_has_gone_unused_for_longer(public_used_at, evicted):
    pool = PagePool(4, list)
    cache_as(pool, "a", [b"own"], now=1)
    cache_as(pool, "a", [b"p1", b"p2", b"p3"], now=public_used_at, is_public=True)
    pool.allocate("new", 1, "b")
    assert {b"own", b"p1", b"p2", b"p3"} - pool._by_digest.keys() == {evicted}


def test_a_flood_does_not_flush_a_public_prefix():
    pool = PagePool(8, list)
    cache_as(pool, "a", [b"p1", b"p2"], now=0, is_public=True)
    for number in range(20):
        cache_as(pool, "b", [b"flood %d" % number], now=1 + number)
    assert len(pool.acquire_prefix("reader", [b"p1", b"p2"], "a")) == 2
