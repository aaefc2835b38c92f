"""Who may see the admin port, and who may change things there."""

import re

import httpx
import pytest

from cachewall.admin import login, sessions
from cachewall.admin.console.pages import PAGES
from tests.support.deployment import ADMIN, ADMIN_TOKEN
from tests.support.servers import eventually
from tests.support.showcase import READ_TOKEN, with_reader

pytestmark = pytest.mark.without("probes")


@pytest.fixture
def gateway(write, upstream, cleanup):
    deployment = with_reader(write([{"url": upstream.url, "name": "one"}], tenants={"globex": {}}))
    return cleanup.enter_context(deployment.running())


def call(gateway, method, path, headers=None, **options):
    """It keeps no cookie."""
    return httpx.request(method, gateway.admin_url + path, headers=headers, **options)


def cookie_for(gateway, token=ADMIN_TOKEN):
    return {"cookie": call(gateway, "POST", "/login", data={"token": token}).headers["set-cookie"].partition(";")[0]}


def as_the_page(gateway, token=ADMIN_TOKEN):
    """The headers with which the console's script makes a change."""
    cookie = cookie_for(gateway, token)
    csrf_token = re.search(r'name="csrf" value="(\w+)"', call(gateway, "GET", "/", cookie).text)[1]
    return cookie | {"x-cachewall-csrf": csrf_token}


def test_nothing_is_shown_without_a_token_or_on_the_tenants_port(gateway, monkeypatch):
    session, reader = cookie_for(gateway), cookie_for(gateway, READ_TOKEN)
    monkeypatch.setattr(sessions, "SESSION_S", -1)
    expired = {"cookie": f"{sessions.COOKIE}={sessions.Sessions(gateway.gateway).start('admin')}"}
    promoted = {"cookie": reader["cookie"].replace("reader", "admin")}
    refused = [{}, gateway.auth("globex"), expired, promoted, {"cookie": f"{sessions.COOKIE}=admin:x"}]
    monkeypatch.setattr(login, "_FREE_GUESSES", 100)
    for path in (*(f"/{page}" for page in PAGES), "/api/status", "/api/incidents", "/metrics"):
        replies = [gateway.http.get(gateway.admin_url + path, headers=headers) for headers in refused]
        assert {reply.status_code for reply in replies} == {401}
        assert not any("globex" in reply.text for reply in replies)
        assert gateway.http.get(path, headers={"authorization": f"Bearer {ADMIN_TOKEN}"}).status_code == 404
    assert "globex" in call(gateway, "GET", "/tenants", session).text


def test_logging_out_ends_that_session_in_every_process_and_after_a_restart(write, upstream, redis):
    deployment = write(upstream.url, settings={"admin": ADMIN, "state": redis.url})
    with deployment.running() as one, deployment.running() as other:
        ended, kept = cookie_for(one), cookie_for(one)
        assert call(other, "GET", "/", ended).status_code == 200
        call(one, "POST", "/logout", ended)
        assert call(one, "GET", "/", ended).status_code == 401
        assert eventually(lambda: call(other, "GET", "/", ended).status_code == 401)
    with deployment.running() as later:
        assert [call(later, "GET", "/", cookie).status_code for cookie in (ended, kept)] == [401, 200]


def test_too_many_logouts_end_the_sessions_of_their_own_role_alone(gateway, monkeypatch):
    monkeypatch.setattr(sessions, "_MAX_ENDED", 2)
    admin, *readers = cookie_for(gateway), *(cookie_for(gateway, READ_TOKEN) for _ in range(4))
    for cookie in readers[:3]:
        call(gateway, "POST", "/logout", cookie)
    cookies = [admin, *readers, cookie_for(gateway, READ_TOKEN)]
    assert [call(gateway, "GET", "/", cookie).status_code for cookie in cookies] == [200, 401, 401, 401, 401, 200]
    assert len(gateway.gateway.state.ended_sessions) == 1


def test_a_cookie_changes_nothing_without_its_own_pages_token(gateway):
    page, other_page = as_the_page(gateway), as_the_page(gateway)
    attempts = [
        {"cookie": page["cookie"]},
        page | {"cookie": other_page["cookie"]},
        page | {"sec-fetch-site": "same-site"},
        page | {"sec-fetch-site": "same-origin"},
    ]
    replies = [call(gateway, "PUT", "/api/tenants/acme", headers, json={}) for headers in attempts]
    assert [reply.status_code for reply in replies] == [401, 401, 401, 201]
    assert gateway.admin("/api/changes").json()["changes"][0]["who"] == "console at 127.0.0.1"
    call(gateway, "POST", "/logout", page | {"sec-fetch-site": "cross-site"})
    call(gateway, "POST", "/logout", page | {"origin": "http://127.0.0.1:1"})
    assert call(gateway, "GET", "/", page).status_code == 200


def test_the_read_only_token_reads_all_but_evidence_and_changes_nothing(gateway):
    paths = gateway.admin("/api/openapi.json").json()["paths"]
    for headers in ({"authorization": f"Bearer {READ_TOKEN}"}, as_the_page(gateway, READ_TOKEN)):
        for path, operations in paths.items():
            for method in operations:
                url = gateway.admin_url + path.format(tenant="globex", key="k", id="x", replica="pool/one")
                status = gateway.http.request(method, url, headers=headers, json={}).status_code
                assert (status == 403) == (method != "get" or path.endswith("evidence")), (method, path)
        assert call(gateway, "GET", "/metrics", headers).status_code == 200
    assert not gateway.gateway.probe_results.quarantines


@pytest.mark.parametrize(
    ("view", "location"),
    [
        ("tenants?q=a%20b", "./tenants?q=a%20b"),
        ("//evil.example", "./"),
        ("https://evil.example", "./"),
        ("?\r\nx: y", "./"),
    ],
)
def test_logging_in_leads_only_to_the_console(gateway, view, location):
    assert call(gateway, "POST", "/login", data={"token": ADMIN_TOKEN, "view": view}).headers["location"] == location


def test_the_two_tokens_must_differ(write, upstream):
    deployment = write(upstream.url, settings={"admin": ADMIN | {"read_token": ADMIN["token"]}})
    assert "read_token is the same as token" in deployment.command("check", status=2)


def test_a_token_too_short_to_guard_anything_opens_nothing(write, upstream):
    deployment = write(upstream.url, settings={"admin": ADMIN})
    (deployment.folder / "admin.token").write_text("a")
    assert "UNSAFE: `admin.token`" in deployment.command("check")
    with deployment.running() as gateway:
        assert gateway.chat().status_code == 200
        assert (
            gateway.http.get(gateway.admin_url + "/metrics", headers={"authorization": "Bearer a"}).status_code == 401
        )


def test_guesses_at_the_token_wait_their_turn_and_so_does_the_right_one(deploy, upstream, monkeypatch):
    gateway = deploy(upstream.url, settings={"admin": ADMIN})

    def status_with(token):
        return gateway.http.get(
            gateway.admin_url + "/metrics", headers={"authorization": f"Bearer {token}"}
        ).status_code

    assert [status_with(token) for token in (*"abcdef", ADMIN_TOKEN)] == [401] * 6 + [200]
    monkeypatch.setattr(login, "_GUESS_INTERVAL_S", 3600)  # as if a long queue of guesses were waiting
    assert [status_with(token) for token in ("g", ADMIN_TOKEN)] == [429, 429]
