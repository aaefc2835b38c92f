"""A gateway that is out of file descriptors says so, and blames nothing else."""

import json
import resource
import socket
import sys
from contextlib import ExitStack

import httpx
import jwt
import psutil
import pytest

from tests.support.servers import eventually
from tests.support.standin import StandIn

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="sets another process's limit")

LIMIT = 64
OUT = f"this process is out of file descriptors (the limit is {LIMIT}): "


def messages(gateway):
    return [json.loads(line)["message"] for line in gateway.log.read_text().split("\n")[:-1]]


def status_for(gateway, tenant):
    return gateway.http.get("/v1/models", headers=gateway.auth(tenant)).status_code


@pytest.mark.without("probes")
def test_out_of_descriptors_it_names_itself_and_still_revokes(write, upstream, state, cleanup):
    issuer = cleanup.enter_context(StandIn())
    issuers = [{"issuer": issuer.root, "audience": "cachewall", "tenants": "*"}]
    deployment = write(upstream.url, kind="generic", settings={"issuers": issuers, **state})
    header = jwt.utils.base64url_encode(b'{"alg": "RS256"}').decode()
    claims = jwt.utils.base64url_encode(json.dumps({"iss": issuer.root}).encode()).decode()

    with deployment.serving() as gateway, ExitStack() as clients:
        assert status_for(gateway, "a") == 200  # This connection stays open.
        [scanner] = eventually(psutil.Process(gateway.process.pid).children)
        resource.prlimit(gateway.process.pid, resource.RLIMIT_NOFILE, (LIMIT, LIMIT))
        url = httpx.URL(gateway.url)

        def take_all_descriptors():
            for _ in range(LIMIT):
                clients.enter_context(socket.create_connection((url.host, url.port)))

        take_all_descriptors()
        eventually(lambda: OUT + "new connections are closed" in messages(gateway))
        (deployment.folder / "policies/a.yaml").unlink()
        eventually(lambda: status_for(gateway, "a") == 401)

        reply = gateway.http.get("/v1/models", headers={"authorization": f"Bearer {header}.{claims}.AAAA"})
        assert (reply.status_code, "The gateway is short of resources" in reply.text) == (503, True)

        scanner.kill()  # There is no room to start another.
        (deployment.folder / "policies/b.yaml").unlink()
        eventually(lambda: OUT + "the configuration cannot be read just now, and is tried again" in messages(gateway))
        clients.close()
        eventually(lambda: status_for(gateway, "b") == 401)

        logged = messages(gateway)
        assert logged.count(OUT + "new connections are closed") <= 2
        blame = ("not valid", "cannot be used", "the last good ones stay", "unexpectedly")
        assert [message for message in logged if any(words in message for words in blame)] == []
