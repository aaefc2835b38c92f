import pytest

from cachewall_backend.engine.scheduler import Scheduler
from cachewall_backend.memory.prefix import PrefixChain
from tests.support.exploration import Bounds, explore
from tests.support.guards import without

pytestmark = pytest.mark.slow

REUSE = Bounds((("a", 18), ("b", 18)), decode_pages=2, prefill_pages=2, faults=2)
REJECTION = Bounds((("a", 18), ("b", 34)), decode_pages=3, prefill_pages=2, faults=2)
SHARED_PREFIX = Bounds((("a", 18), ("a", 20)), decode_pages=3, prefill_pages=3, faults=1)
PUBLIC_PREFIX = Bounds((("a", 34), ("b", 34)), decode_pages=4, prefill_pages=4, faults=1, public_tokens=16)
FAULTS = {"lose", "repeat", "cancel", "time_out", "expire", "kill_prefill", "copy_in"}


@pytest.mark.parametrize(("bounds", "answered"), [(REUSE, 2), (REJECTION, 1), (SHARED_PREFIX, 2), (PUBLIC_PREFIX, 2)])
def test_no_interleaving_reads_writes_or_loses_a_page_wrongly(bounds, answered):
    found = explore(bounds)
    print(f"{found.states} states")
    assert (found.broken, found.trace) == (None, ())
    assert found.moves > FAULTS and found.most_answered == answered


def test_a_rejected_prompt_that_goes_on_to_decode_is_found():
    with without("transfer check"):
        found = explore(REJECTION._replace(faults=0))
    assert found.broken == "a page was read before its owner wrote it"
    assert ("deliver", ("refused", "t-2")) in found.trace


def test_a_release_before_the_write_has_ended_is_found():
    with without("deferred release"):
        found = explore(REUSE)
    assert found.broken == "a page was written by a former owner"
    assert [move[0] for move in found.trace[-2:]] in (["cancel", "copy_in"], ["time_out", "copy_in"])


def test_a_page_that_is_never_given_back_is_found(monkeypatch):
    end_transfer = Scheduler.end_transfer
    monkeypatch.setattr(
        Scheduler, "end_transfer", lambda self, t: end_transfer(self, t) if t.wanted else not self.transfers.pop(t)
    )
    assert explore(Bounds((("a", 18),), 2, 2, faults=1)).broken.startswith("the pages do not add up")


def test_a_tenants_page_that_is_cached_as_public_is_found(monkeypatch):
    def one_page_late(chain, index):
        return b"public" if index == 0 else chain._digests[-1]

    monkeypatch.setattr(PrefixChain, "_link_before", one_page_late)
    assert explore(PUBLIC_PREFIX._replace(faults=0)).broken == "a page was read before its owner wrote it"
