import os
from contextlib import ExitStack

import pytest
from hypothesis import settings

from tests.support.deployment import Deployment
from tests.support.provider import Provider
from tests.support.redis import RedisServer
from tests.support.standin import StandIn

os.environ.setdefault("GOMP_SPINCOUNT", "20000")  # as `cachewall backend` does, before torch is imported
if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):  # Compute threads that outnumber the cores crawl.
    os.environ["OMP_NUM_THREADS"] = str(max(1, os.cpu_count() // int(workers)))

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")

pytest_plugins = ["tests.support.model", "tests.support.llama"]


def pytest_collection_modifyitems(items):
    """The longest go first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: item.path.parent.name != "end_to_end")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """CI installs every outside program, so a skip there hides a test. Only a GPU or others' data may be missing."""
    report = yield
    if report.skipped and os.environ.get("CI") and not any(map(item.get_closest_marker, ["gpu", "outside_data"])):
        report.outcome = "failed"
    return report


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def upstream(cleanup):
    return cleanup.enter_context(StandIn())


@pytest.fixture
def provider(cleanup):
    return cleanup.enter_context(Provider())


@pytest.fixture
def deploy(write, cleanup):
    """Write a configuration for an upstream, and start a gateway on it."""

    def start(url, **options):
        return cleanup.enter_context(write(url, **options).running())

    return start


@pytest.fixture
def gateway(deploy, upstream):
    return deploy(upstream.url)


@pytest.fixture
def write(tmp_path_factory):
    """Write a configuration without starting anything."""
    return lambda url, **options: Deployment(tmp_path_factory.mktemp("gateway"), url, **options)


@pytest.fixture
def redis(tmp_path_factory, cleanup):
    return cleanup.enter_context(RedisServer(tmp_path_factory.mktemp("redis")))


@pytest.fixture(params=["embedded", "redis"])
def state(request):
    """The `state` setting, for each store in turn."""
    return {"state": request.getfixturevalue("redis").url if request.param == "redis" else "state"}
