"""Usage that a release left in a spool file, while its Redis was down, is counted by today's gateway."""

import asyncio
import json
import os
import shutil
import time
from contextlib import aclosing

import pytest

from cachewall.config.load import load_settings
from cachewall.state.ledger import Ledger
from cachewall.state.records import Retention
from cachewall.state.state import open_store
from tests.released.scenarios import usage_by_tenant


@pytest.fixture
def recorded(release):
    return json.loads((release / "spool.json").read_text())


def copy_spool(release, folder, age_days):
    """Copy the spool and date it. Only a file of the last 27 days is adopted, and git does not keep its time."""
    shutil.copytree(release / "spool", folder, dirs_exist_ok=True)
    modified = time.time() - age_days * 86400
    for path in folder.iterdir():
        os.utime(path, (modified, modified))


def test_a_gateway_counts_the_spool_once_and_deletes_it(release, recorded, write, upstream, state):
    deployment = write(upstream.url, settings=state)
    spool = deployment.folder / "state/spool"
    for _ in range(2):
        copy_spool(release, spool, age_days=26)
        with deployment.running():
            assert not list(spool.iterdir())

        usage = usage_by_tenant(deployment)
        assert usage.keys() == recorded["usage"].keys()
        for tenant, counts in recorded["usage"].items():
            assert usage[tenant].items() >= counts.items()  # Today's counts may have more columns.


def test_each_request_record_in_the_spool_is_kept(release, recorded, write, upstream, state, tmp_path):
    copy_spool(release, tmp_path, age_days=0)
    settings = load_settings(write(upstream.url, settings=state).path)
    keep_all = Retention(seconds=time.time(), records=100)  # A gateway would trim them, as they grow old.

    async def adopt():
        async with aclosing(open_store(settings)) as store:
            await store.connect()
            await Ledger(store, "heir", tmp_path, keep_all).adopt_spools()
            return await store.requests(0, float("inf"))

    records = asyncio.run(adopt())

    assert [record.id for record in records] == recorded["request_ids"]
    assert [(record.tenant, record.status) for record in records] == [("a", 200), ("a", 200), ("b", 200), ("b", 400)]


def test_a_spool_past_the_age_limit_is_set_aside(release, write, upstream):
    deployment = write(upstream.url)
    spool = deployment.folder / "state/spool"
    copy_spool(release, spool, age_days=28)

    with deployment.running():
        assert [path.suffix for path in spool.iterdir()] == [".rejected"]
    assert deployment.usage() == {}
