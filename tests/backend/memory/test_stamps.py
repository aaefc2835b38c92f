import pytest
import torch

from cachewall_backend.errors import InvariantError
from cachewall_backend.memory.layout import KVShape, PageRef, PublicPages, Span
from cachewall_backend.memory.store import KVStore, OwnershipError, StepAccess

FULL, PARTIAL, FOREIGN, BLANK = PageRef(0, 1), PageRef(1, 2), PageRef(2, 3), PageRef(3, 4)


def write(store, span, layers=2):
    access = StepAccess(store, [span])
    for layer in range(layers):
        access.write(layer, torch.ones(span.end - span.start, store.shape.width))
    return access


@pytest.fixture
def store():
    store = KVStore(KVShape(2, 1, 2), 4, torch.float32, torch.device("cpu"))
    assert not store.data.any()
    write(store, Span(b"a", [FULL, PARTIAL], 0, 20))
    write(store, Span(b"b", [FOREIGN], 0, 16))
    return store


def test_the_owner_continues_where_it_stopped(store):
    write(store, Span(b"a", [FULL, PARTIAL, BLANK], 20, 33))
    assert [tuple(store.stamps[page]) for page in (1, 3)] == [(b"a", 2, 16), (b"a", 4, 1)]


@pytest.mark.parametrize(
    ("table", "start", "reason"),
    [
        ([FOREIGN, PARTIAL], 20, "another partition"),
        ([FULL, FOREIGN], 16, "another partition"),
        ([BLANK, PARTIAL], 20, "not been written"),
        ([FULL, PARTIAL], 21, "not been written"),
        ([FULL, PARTIAL], 19, "overwrite"),
        ([FULL, FULL], 16, "overwrite"),
        ([PageRef(0, 9), PARTIAL], 20, "another generation"),
        ([PageRef(4, 1), PARTIAL], 20, "outside the pool"),
        ([PageRef(-4, 1), PARTIAL], 20, "outside the pool"),
        ([FULL], 16, "does not cover"),
    ],
)
def test_a_wrong_block_table_gets_no_access(store, table, start, reason):
    before = store.data.clone()
    with pytest.raises(OwnershipError, match=reason):
        write(store, Span(b"a", table, start, start + 1))
    assert torch.equal(store.data, before)


def test_two_writers_of_one_blank_page_are_both_refused_and_a_bystander_is_not(store):
    with pytest.raises(OwnershipError) as error:
        StepAccess(store, [Span(b"a", [BLANK], 0, 1), Span(b"a", [FULL, PARTIAL], 20, 21), Span(b"b", [BLANK], 0, 1)])
    assert list(error.value.reasons) == [0, 2]


def test_zeroing_clears_the_data_and_locks_the_former_owner_out(store):
    assert store.data[:, 0].all()
    store.zero([0])
    assert not store.data[:, 0].any()
    with pytest.raises(OwnershipError, match="another generation"):
        write(store, Span(b"a", [FULL], 0, 1))
    write(store, Span(b"b", [PageRef(0, 5)], 0, 1))


def test_a_write_counts_only_once_it_has_reached_every_layer(store):
    access = write(store, Span(b"a", [BLANK], 0, 4), layers=1)
    with pytest.raises(InvariantError, match="read before it was written"):
        access.read(1, access.page_index([0]), torch.empty(1, 16, 4))
    with pytest.raises(OwnershipError, match="not been written"):
        StepAccess(store, [Span(b"a", [BLANK], 4, 5)])


PUBLIC = PublicPages(b"p", 1)


@pytest.fixture
def public_store():
    """The partition `a` has filled a public page, and then one of its own."""
    store = KVStore(KVShape(2, 1, 2), 4, torch.float32, torch.device("cpu"))
    write(store, Span(b"a", [FULL, PARTIAL], 0, 32, PUBLIC))
    return store


def test_any_partition_of_a_prefix_reads_its_public_page(public_store):
    write(public_store, Span(b"b", [FULL, BLANK], 16, 17, PUBLIC))
    assert [public_store.stamps[page].partition for page in (0, 1, 3)] == [b"p", b"a", b"b"]


@pytest.mark.parametrize(
    ("span", "reason"),
    [
        pytest.param(Span(b"a", [FULL, BLANK], 16, 17), "another partition", id="read as the writer's own"),
        pytest.param(Span(b"b", [FULL, BLANK], 16, 17, PublicPages(b"q", 1)), "another partition", id="other prefix"),
        pytest.param(Span(b"b", [FULL, PARTIAL, BLANK], 32, 33, PublicPages(b"p", 2)), "another partition", id="late"),
        pytest.param(Span(b"b", [FULL, PARTIAL, BLANK], 32, 33, PUBLIC), "another partition", id="the page behind"),
        pytest.param(Span(b"a", [FULL], 15, 16, PUBLIC), "overwrite", id="written again"),
    ],
)
def test_a_public_page_is_nobodys_own_and_a_tenants_page_is_never_public(public_store, span, reason):
    with pytest.raises(OwnershipError, match=reason):
        write(public_store, span)
