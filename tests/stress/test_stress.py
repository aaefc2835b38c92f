import sys

import pytest

from tests.stress import abuse, abusers, traffic

pytestmark = pytest.mark.slow


def test_no_reply_strays_nothing_leaks_and_the_ledger_adds_up(tmp_path):
    results = traffic.run(tmp_path, 4000)
    assert not results.problems
    assert all(results.counts[name] for name in ("whole", "cancelled", "failed cleanly", "restarts", "reloads"))


def test_a_shared_connection_pool_fails_it(tmp_path):
    assert traffic.run(tmp_path, 3000, altered="shared-pool").problems["a reply or a header reached the wrong caller"]


@pytest.mark.skipif(sys.platform != "linux", reason="it caps and reads a process's memory as only Linux can")
def test_every_abuse_is_refused_or_served_while_a_quiet_tenant_loses_no_request(tmp_path):
    with abuse.target(tmp_path, scale=1) as target, target.with_quiet_tenant():
        siege = target.besiege()
    assert siege.outcome.lost == 0 and abusers.unexpected(siege.said, all_at_once=True) == {}
