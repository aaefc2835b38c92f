import time

import pytest

from cachewall.admin import login
from tests.support.deployment import ADMIN, ADMIN_TOKEN, SECRET
from tests.support.servers import eventually
from tests.support.showcase import browser, log_in, showcase

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="document.title=1">'


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    with showcase(tmp_path_factory.mktemp("console"), MARKUP) as gateway:
        yield gateway


@pytest.fixture(scope="module")
def chromium():
    with browser() as driver:
        yield driver


def texts(driver, selector):
    return [element.text for element in driver.find_elements("css selector", selector)]


def test_one_look_shows_the_healthy_the_broken_and_the_quarantined(live, chromium):
    log_in(chromium, live, "wrong")
    assert texts(chromium, "[role=alert]") == ["That is not the token."]
    log_in(chromium, live)
    assert texts(chromium, "#summary h1") == ["3 of 4 tenants are apart on every model"]
    umbrella, acme, *_ = texts(chromium, "#tenants tbody tr")
    assert "no partition, held" in umbrella
    assert "salt, proven" in acme
    assert "marker, proven" in acme
    chromium.find_elements("css selector", "#tenants tbody tr:nth-child(2) summary")[1].click()
    assert all(
        words in texts(chromium, "details[open]")[0] for words in ("the salt is broken", "ago: the owner hit 10 times")
    )
    quarantined, broken, healthy, _ = texts(chromium, "#replicas tbody tr")
    assert "quarantined" in quarantined
    assert "8,192 short 6,144" in broken
    assert "healthy 8,192 65,536" in healthy
    assert "cachewall served spot/spot-1 --since 1d" in texts(chromium, "#incidents code")
    assert len(chromium.find_elements("css selector", "#plots svg circle")) >= 2
    assert MARKUP in texts(chromium, "#tenants thead th") and chromium.title == "cachewall"
    loaded = chromium.execute_script("return performance.getEntriesByType('resource').map(entry => entry.name)")
    assert loaded == [live.admin_url + "/style.css"]
    assert chromium.execute_script("return document.cookie") == ""
    chromium.find_element("css selector", "nav button").click()
    assert chromium.find_element("name", "token")


def test_5000_tenants_are_paged_and_searched(deploy, upstream, chromium):
    tenants = {f"tenant-{number:04}": {"timing": "off" if number == 4321 else "auto"} for number in range(5000)}
    log_in(chromium, deploy(upstream.url, tenants=tenants, settings={"admin": ADMIN}))
    assert (
        texts(chromium, "#tenants tbody th")[:2] == ["tenant-4321", "tenant-0000"]
        and len(chromium.page_source) < 200_000
    )
    chromium.find_element("link text", "Next").click()
    assert chromium.find_element("link text", "Previous") and texts(chromium, "#tenants tbody th")[0] == "tenant-0024"
    chromium.find_element("name", "q").send_keys("NT-123\n")
    eventually(lambda: "q=NT-123" in chromium.current_url)
    assert len(texts(chromium, "#tenants tbody th")) == 10


def test_scripts_get_the_same_as_json(live):
    status = live.admin("/api/status?q=held").json()
    assert (status["summary"]["apart"], [row["tenant"] for row in status["tenants"]]) == (3, ["umbrella"])
    assert status["replicas"][0]["quarantine"]
    assert {"broken_salt", "short_pool"} < {one["kind"] for one in status["incidents"]}
    assert any(minute["hit_rate"] for minute in status["history"]["chat"])
    assert live.admin("/api/status?offset=x").status_code == 400


@pytest.mark.parametrize("path", ["/", "/api/status", "/metrics"])
def test_nothing_is_shown_without_the_token_or_on_the_tenants_port(live, path, monkeypatch):
    session = login.new_session(ADMIN_TOKEN, SECRET)
    monkeypatch.setattr(login, "SESSION_S", -1)
    cookies = [
        login.new_session(ADMIN_TOKEN, SECRET),
        f"{int(time.time()) + 999}.{session.partition('.')[2]}",
        "x",
        session,
    ]
    sent = [{}, live.auth("acme"), *({"cookie": f"{login.COOKIE}={cookie}"} for cookie in cookies)]
    replies = [live.http.get(live.admin_url + path, headers=headers) for headers in sent]
    assert [reply.status_code for reply in replies] == [401] * 5 + [200]
    assert not any("globex" in reply.text for reply in replies[:5])
    for headers in (*sent, {"authorization": f"Bearer {ADMIN_TOKEN}"}):
        assert live.http.get(path, headers=headers).status_code == 404
    assert live.http.post(live.admin_url + path, headers=sent[-1]).status_code == 405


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
