import logging
import os
from contextlib import ExitStack

import pytest
from hypothesis import settings

from cachewall.probes.client import ProbeClient
from tests.support.deployment import WALLS, Deployment
from tests.support.engine import Engine
from tests.support.provider import Provider
from tests.support.redis import RedisServer
from tests.support.servers import eventually
from tests.support.standin import PROBE_HEADER, StandIn

os.environ.setdefault("GOMP_SPINCOUNT", "20000")  # as `cachewall backend` does, before torch is imported
if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):  # Compute threads that outnumber the cores crawl.
    os.environ["OMP_NUM_THREADS"] = str(max(1, os.cpu_count() // int(workers)))

# No cloud's library may find this machine's own credentials, or ask a metadata server. Loopback needs no proxy.
for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "GCE_"))]:
    del os.environ[name]
os.environ |= {
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_EC2_METADATA_DISABLED": "true",
    "no_proxy": ",".join(
        filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1,localhost"])
    ),
}

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")

pytest_plugins = ["tests.support.model", "tests.support.llama"]


def pytest_collection_modifyitems(items):
    """The longest go first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: item.path.parent.name != "end_to_end")


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("isolation"):
        metafunc.parametrize("walls_off", [(), WALLS], ids=["default walls", "this wall alone"], indirect=True)
    elif metafunc.definition.get_closest_marker("held_and_unheld") and "walls_off" in metafunc.fixturenames:
        is_never_held = any("hold" in mark.args for mark in metafunc.definition.iter_markers("without"))
        if not is_never_held:
            metafunc.parametrize("walls_off", [(), ("hold",)], ids=["held", "unheld"], indirect=True)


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
def start_engine(cleanup):
    return lambda *args, **options: cleanup.enter_context(Engine(*args, **options))


@pytest.fixture
def engine(start_engine):
    return start_engine()


@pytest.fixture
def walls_off(request):
    """The walls that this test's gateways go without: those of its `without` marks, and as a rule none."""
    marked = [wall for mark in request.node.iter_markers("without") for wall in mark.args]
    return (*getattr(request, "param", ()), *marked)


@pytest.fixture
def labelled_probes(monkeypatch):
    """Makes the probes of a gateway in this process say what they are, so that stand-ins keep them off their lists."""
    build = ProbeClient._build_call

    def labelled(*args, **options):
        call = build(*args, **options)
        return call.with_http(call.http.with_headers({PROBE_HEADER: "yes"}))

    monkeypatch.setattr(ProbeClient, "_build_call", labelled)


@pytest.fixture
def log_line(caplog):
    """The fields that a gateway in this process has logged for a reply."""
    caplog.set_level(logging.INFO, "cachewall")

    def lines(reply):
        fields = [getattr(record, "fields", {}) for record in caplog.records]
        return [one for one in fields if one.get("request_id") == reply.headers["x-request-id"] and "held" in one]

    return lambda reply: eventually(lambda: lines(reply))[0]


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
def write(tmp_path_factory, walls_off, labelled_probes):
    """Write a configuration without starting anything. It has the default walls, and a hold of 10 ms."""

    def write(url, **options):
        options = {"without": walls_off, "quick_hold": True, **options}
        return Deployment(tmp_path_factory.mktemp("gateway"), url, **options)

    return write


@pytest.fixture
def redis(tmp_path_factory, cleanup):
    return cleanup.enter_context(RedisServer(tmp_path_factory.mktemp("redis")))


@pytest.fixture(params=["embedded", "redis"])
def state(request):
    """The `state` setting, for each store in turn."""
    return {"state": request.getfixturevalue("redis").url if request.param == "redis" else "state"}
