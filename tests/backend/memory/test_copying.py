"""Whole pages on their way from one store to another."""

import pytest
import torch
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from cachewall_backend.errors import InvariantError
from cachewall_backend.kv_transfer import checksum
from cachewall_backend.memory.copying import copy_in, copy_out
from cachewall_backend.memory.layout import KVShape, PageRef, Span
from cachewall_backend.memory.store import KVStore, OwnershipError

SOURCE = Span(b"a", [PageRef(2, 1), PageRef(0, 2)], 0, 20)
TARGET = Span(b"a", [PageRef(1, 1), PageRef(3, 2)], 0, 19)


def new_store():
    return KVStore(KVShape(2, 1, 2), 4, torch.float32, torch.device("cpu"))


@pytest.fixture
def source():
    store = new_store()
    copy_in(store, SOURCE, torch.rand(2, 2, 16, 4) + 1)
    return store


def test_pages_arrive_in_their_places_with_nothing_after_the_end(source):
    values = copy_out(source, SOURCE._replace(end=19))
    assert source.data[:, 0, 3].all() and not values[:, 1, 3:].any()
    values[:, 1, 3:] = 5
    target = new_store()
    copy_in(target, TARGET, values)
    assert torch.equal(target.data[:, 1], source.data[:, 2])
    assert torch.equal(target.data[:, 3, :3], source.data[:, 0, :3])
    assert int(target.data.count_nonzero()) == 2 * 19 * 4 and target.stamps.is_written(TARGET)


def test_a_page_is_copied_only_by_its_owner_and_from_its_start(source):
    before = source.data.clone()
    with pytest.raises(OwnershipError):
        copy_out(source, SOURCE._replace(partition=b"b"))
    with pytest.raises(OwnershipError):
        copy_in(source, SOURCE._replace(partition=b"b"), torch.ones(2, 2, 16, 4))
    with pytest.raises(InvariantError, match="where a page does"):
        copy_in(source, SOURCE._replace(start=20, end=21), torch.ones(2, 1, 16, 4))
    assert torch.equal(source.data, before)


def test_a_checksum_taken_in_parts_is_that_of_the_whole(source, monkeypatch):
    monkeypatch.setattr(checksum, "_PART_BYTES", 100)
    values = copy_out(source, SOURCE)
    whole = AESGCM(bytes(16)).encrypt(bytes(12), b"", values.numpy().tobytes())
    assert checksum.checksum_of(values, bytes(16)) == whole
