"""Today's gateway opens the stores that a release wrote.

The release probed the replica `one`, whose pool was smaller than it said and whose Messages route ignored the salt.
The replica `two` was quarantined by hand. Then tenant a sent two requests, and b sent one.
"""

import shutil

import pytest

from cachewall.state.sqlite_file import FILE_NAME
from tests.support.engine import words
from tests.support.managed import call, command
from tests.support.redis import RedisServer
from tests.support.requests import PATHS, plain
from tests.support.servers import eventually


@pytest.mark.parametrize("store", ["sqlite", "redis"])
def test_the_ledger_and_every_closed_wall_are_kept_and_old_proofs_are_made_again(
    release, write, start_engine, cleanup, tmp_path, caplog, store
):
    one = start_engine(16384)
    two = start_engine()
    state = "state"
    if store == "redis":
        shutil.copy(release / "stores/dump.rdb", tmp_path)
        state = cleanup.enter_context(RedisServer(tmp_path)).url
    urls = [{"url": one.url, "name": "one"}, {"url": two.url, "name": "two"}]
    deployment = write(urls, settings={"state": state})
    if store == "sqlite":
        (deployment.folder / "state").mkdir()
        shutil.copy(release / "stores/store.sqlite", deployment.folder / "state" / FILE_NAME)

    assert {key: counts.requests for key, counts in deployment.usage().items()} == {("a", "chat"): 2, ("b", "chat"): 1}
    incidents = deployment.command("incidents", "--json")["incidents"]
    assert {"broken_salt", "boundary"} <= {incident["kind"] for incident in incidents}
    with deployment.running() as gateway:
        statuses = [gateway.post(PATHS["chat"], json=plain("chat", words(size))).status_code for size in (2000, 6000)]
        assert statuses == [200, 400]
        assert not two.seen
        partition = gateway.status()["partition"]
        assert partition["chat"]["verdict"] == "unproven"
        assert partition["messages"]["state"] == "marker"
        assert gateway.gateway.probe_results.calibrations
        command(deployment, "tenant", "add", "acme")
        key = command(deployment, "key", "add", "acme", "ci", "--json")["key"]
        eventually(lambda: call(gateway, key).status_code == 200)
    assert command(deployment, "evidence", "b", "--json")["requests"]["not_recorded"] == 1
    assert [row["key"] for row in command(deployment, "usage", "--tenant", "b", "--by", "key", "--json")["usage"]] == [
        "(none)"
    ]
    assert "cannot be read" not in caplog.text
