import pytest

from tests.stress import abuse, traffic

pytestmark = pytest.mark.slow


def test_no_reply_strays_nothing_leaks_and_the_ledger_adds_up(tmp_path):
    results = traffic.run(tmp_path, 4000)
    assert not results.problems
    assert all(results.counts[name] for name in ("whole", "cancelled", "failed cleanly", "restarts", "reloads"))


@pytest.mark.parametrize("altered", ["broken-pool", "shared-pool"])
def test_a_broken_connection_pool_fails_it(tmp_path, altered):
    assert traffic.run(tmp_path, 2000, altered=altered).problems["a reply or a header reached the wrong caller"]


def test_every_attack_is_refused_while_a_well_behaved_tenant_is_served(tmp_path):
    endings, statuses, *_ = abuse.run(tmp_path, altered="impatient", limit=2**22)
    said = {name: ending.said for name, ending in endings.items()}
    assert "429" in said.pop("8 large bodies that stop short") and said.pop("endless headers") in ("431", "closed")
    assert said.pop("10 compression bombs") in ("413", "413 429")
    assert said == {
        "200 connections that send nothing": "closed",
        "200 that drip their headers": "closed",
        "100 that drip their bodies": "408",
        "a refused body that never ends": "401",
        "10 readers that never read": "closed",
        "a million empty lists": "413",
        "an upstream's endless event": "502",
        "an upstream's endless keep-alives": "502",
        "3,000 bad credentials": "401",
    }
    assert set(statuses) == {200}
