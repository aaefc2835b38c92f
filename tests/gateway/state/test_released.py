"""Stores that the first release, 5f85107, wrote itself.

It probed the replica `one`, whose pool was smaller than it said and whose Messages route ignored the salt. The replica
`two` was quarantined by hand. Then tenant a sent two requests, and b sent one.
"""

import shutil
from pathlib import Path

import pytest

from cachewall.state.embedded import FILE_NAME
from tests.support.engine import words
from tests.support.redis import RedisServer
from tests.support.requests import PATHS, plain

RELEASED = Path(__file__).with_name("released")


@pytest.mark.parametrize("store", ["sqlite", "redis"])
def test_the_ledger_and_every_closed_wall_are_kept_and_old_proofs_are_made_again(
    write, start_engine, cleanup, tmp_path, caplog, store
):
    one, two = start_engine(16384), start_engine()
    state = "state"
    if store == "redis":
        shutil.copy(RELEASED / "dump.rdb", tmp_path)
        state = cleanup.enter_context(RedisServer(tmp_path)).url
    urls = [{"url": one.url, "name": "one"}, {"url": two.url, "name": "two"}]
    deployment = write(urls, settings={"state": state})
    if store == "sqlite":
        (deployment.folder / "state").mkdir()
        shutil.copy(RELEASED / "store.sqlite", deployment.folder / "state" / FILE_NAME)

    assert {key: counts.requests for key, counts in deployment.usage().items()} == {("a", "chat"): 2, ("b", "chat"): 1}
    assert {"broken_salt", "boundary"} <= {
        one["kind"] for one in deployment.command("incidents", "--json")["incidents"]
    }
    with deployment.running() as gateway:
        statuses = [gateway.post(PATHS["chat"], json=plain("chat", words(size))).status_code for size in (2000, 6000)]
        assert statuses == [200, 400] and not two.seen
        partition = gateway.status()["partition"]
        assert partition["chat"]["verdict"] == "unproven" and partition["messages"]["state"] == "marker"
        assert gateway.gateway.facts.calibrations
    assert "cannot be read" not in caplog.text
