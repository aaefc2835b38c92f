import pytest

from tests.support.deployment import ADMIN
from tests.support.managed import api, call, command, sign_up
from tests.support.servers import eventually, free_port

pytestmark = pytest.mark.slow

STORY = [{"role": "user", "content": "The lighthouse keeper counted the ships. " * 6}]


@pytest.mark.without("probes")  # Their pages would be counted among the tenants'.
def test_a_tenant_is_erased_on_every_replica_under_every_secret(start_backend, write):
    backends = [start_backend(), start_backend()]
    deployment = write(None, kind="cachewall")
    for secret, backend in zip(("secret", "new"), backends, strict=True):
        (deployment.folder / "new").write_text("another-secret-for-tests-0123456789abcdef")
        deployment.settings["upstreams"]["pool"]["urls"] = backend.url
        deployment.write_settings(secret={"file": secret})
        with deployment.running() as gateway:
            assert [gateway.chat(tenant, messages=STORY, max_tokens=1).status_code for tenant in "ab"] == [200, 200]
    eventually(lambda: all(backend.is_idle() for backend in backends))
    before = [backend.stats()["pages"]["cached"] for backend in backends]
    deployment.settings["upstreams"]["pool"]["urls"] = [backend.url for backend in backends]
    deployment.write_settings(previous_secrets=[{"file": "secret"}])
    rows = deployment.command("erase", "a", "--json")["replicas"]
    assert [(row["result"], 2 * row["pages"]) for row in rows] == [("erased", pages) for pages in before] and all(
        before
    )
    assert [2 * int(backend.engine.store.data.any(dim=(0, 2, 3)).sum()) for backend in backends] == before


@pytest.mark.without("probes")
def test_a_managed_tenant_is_erased_under_each_of_its_identities_with_a_receipt(start_backend, deploy):
    backend = start_backend()
    gateway = deploy(backend.url, kind="cachewall", settings={"admin": ADMIN})
    for _ in range(2):
        assert call(gateway, sign_up(gateway, "acme"), messages=STORY, max_tokens=1).status_code == 200
        api(gateway, "DELETE", "/tenants/acme")
    eventually(backend.is_idle)
    pages = backend.stats()["pages"]["cached"]
    receipt = command(gateway.deployment, "erase", "acme", "--removed", "--json")["receipt"]
    assert (receipt["complete"], receipt["pages"], backend.stats()["pages"]["cached"]) == (True, pages, 0)
    [erasure] = api(gateway, "GET", "/tenants/acme/evidence").json()["erasures"]
    assert (erasure["receipt"], erasure["pages"] > 0) == (receipt["id"], True)


@pytest.mark.parametrize(
    ("kind", "flags", "status", "said"),
    [
        ("cachewall", ["a"], 1, "cannot be reached"),
        ("vllm", ["a"], 3, "cannot erase"),
        ("vllm", ["aa"], 2, "--removed"),
        ("cachewall", ["aa", "--removed"], 1, "failed"),
    ],
)
def test_what_was_not_erased_is_never_reported_as_done(write, kind, flags, status, said):
    assert said in write(f"http://127.0.0.1:{free_port()}/v1", kind=kind).command("erase", *flags, status=status)
