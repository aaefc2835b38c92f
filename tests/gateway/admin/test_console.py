"""The console in a real browser, as an operator uses it."""

import json
import subprocess

import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.select import Select

from tests.support.deployment import ADMIN, ADMIN_TOKEN
from tests.support.engine import words
from tests.support.managed import api, call
from tests.support.manual import ROOT
from tests.support.servers import eventually
from tests.support.showcase import READ_TOKEN, browser, log_in, resize, showcase
from tests.support.standin import StandIn, completion

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="document.title=1">'
AXE = ROOT / ".venv/axe/node_modules/axe-core/axe.min.js"


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    with showcase(tmp_path_factory.mktemp("console"), MARKUP) as gateway:
        api(gateway, "PUT", "/tenants/hooli", {"models": ["chat"]})
        api(gateway, "POST", "/tenants/hooli/keys", {"name": "first"})
        yield gateway


@pytest.fixture(scope="module")
def driver():
    with browser() as started:
        yield started


@pytest.fixture
def chromium(driver):
    resize(driver, 1280)
    return driver


def texts(driver, selector):
    """It reads all at once, since the page replaces its parts as it updates."""
    script = (
        "return [...document.querySelectorAll(arguments[0])].map(one => one.innerText.replace(/\\s+/g, ' ').trim())"
    )
    return driver.execute_script(script, selector)


def shows(driver, selector, words, timeout=30):
    return eventually(lambda: any(words in text for text in texts(driver, selector)), timeout)


def press(driver, label, *, confirm=False):
    """Reach a button or a link with the Tab key alone, and press Enter."""
    for _ in range(80):
        if driver.execute_script("return document.activeElement.innerText") == label:
            ActionChains(driver).send_keys(Keys.ENTER).perform()
            if confirm:
                driver.switch_to.alert.accept()
            return
        ActionChains(driver).send_keys(Keys.TAB).perform()
    pytest.fail(f"the keyboard does not reach {label}")


def every_view(gateway):
    incident = gateway.admin("/api/incidents").json()["incidents"][0]["id"]
    lists = ["", "tenants", "models", "replicas", "incidents"]
    names = ["tenant?name=hooli", "tenant?name=acme", f"model?name={MARKUP}", "replica?name=legacy/fork-0"]
    return [*lists, *names, f"incident?id={incident}", f"tenant?name={MARKUP}"]


def test_one_look_shows_the_leak_first_and_then_the_rest(live, chromium):
    log_in(chromium, live, "wrong")
    assert texts(chromium, "[role=alert]") == ["That is not the token."]
    log_in(chromium, live)
    assert texts(chromium, "#summary.bad h1") == ["Text may have crossed between tenants on spot/spot-1"]
    assert "A replica mixed up two replies on spot/spot-1" in texts(chromium, "#incidents li")[0]
    assert texts(chromium, "#exposure .figure, #traffic .figure") == ["Perhaps", "4"]
    assert texts(chromium, "#tenants tbody tr")[0].startswith("umbrella held chat: no partition, held")
    assert chromium.execute_script("return document.cookie") == ""

    chromium.get(live.admin_url + "/tenant?name=acme")
    chromium.find_elements("tag name", "summary")[1].click()
    assert shows(chromium, "details[open]", "the salt is broken")
    assert texts(chromium, "#traffic tbody tr")[0].startswith("chat 2 0 0")
    chromium.get(live.admin_url + "/replicas")
    quarantined, broken, *_ = texts(chromium, "#replicas tbody tr")
    assert "quarantined" in quarantined
    assert "8,192 short 6,144" in broken


@pytest.mark.parametrize(("width", "dark"), [(1280, False), (360, True)], ids=["wide", "a phone, dark"])
def test_every_page_fits_is_accessible_and_keeps_text_as_text(live, chromium, width, dark):
    if not AXE.exists():
        pytest.skip("needs axe-core: make axe")
    api(live, "POST", "/replicas/spot/spot-0/quarantine", {"note": MARKUP})
    api(live, "POST", "/replicas/spot/spot-0/release", {"force": True})
    resize(chromium, width, dark=dark)

    def check(view):
        chromium.execute_script(AXE.read_text())
        violations = chromium.execute_async_script("axe.run().then(found => arguments[0](found.violations))")
        assert [(each["id"], each["nodes"][0]["html"]) for each in violations] == [], view
        assert chromium.execute_script("return document.documentElement.scrollWidth") <= width, view
        assert not chromium.execute_script("return document.images.length"), view
        loaded = chromium.execute_script("return performance.getEntriesByType('resource').map(entry => entry.name)")
        assert all(url.startswith(live.admin_url) for url in loaded)

    log_in(chromium, live, "wrong")
    check("the login")
    log_in(chromium, live)
    resolved = live.admin("/api/incidents?state=resolved").json()["incidents"][0]
    for view in [*every_view(live), f"incident?id={resolved['id']}"]:
        chromium.get(f"{live.admin_url}/{view}")
        check(view)
    assert MARKUP in texts(chromium, "#heading dd")
    chromium.get(live.admin_url + "/tenants")
    level = chromium.find_element("css selector", "#tenants tbody .pill")
    assert (level.text, level.rect["x"] + level.rect["width"] < width) == ("held", True)


def test_a_shared_search_outlasts_the_login_and_a_cookie_does_not_outlast_the_logout(live, chromium):
    for view in ("tenants?q=held", "?q=held"):
        log_in(chromium, live, view=view)
        assert texts(chromium, "#tenants tbody th") == ["umbrella"]
    assert texts(chromium, "#tenants a.held") == ["1 held"]
    cookie = chromium.get_cookies()[0]
    press(chromium, "Log out")
    assert chromium.find_element("name", "token")
    chromium.add_cookie(cookie)
    chromium.get(live.admin_url)
    assert chromium.find_element("name", "token")


def test_a_reader_is_offered_no_action(live, chromium):
    log_in(chromium, live, READ_TOKEN)
    for view in every_view(live):
        chromium.get(f"{live.admin_url}/{view}")
        assert texts(chromium, "form[data-method], a[download], .session .pill") == ["read-only"]


def test_another_sites_page_changes_nothing_with_the_operators_cookie(live, chromium, cleanup):
    log_in(chromium, live)
    elsewhere = cleanup.enter_context(StandIn())
    elsewhere.pages["/"] = "Another site"
    chromium.get(elsewhere.root)
    script = "fetch(arguments[0], {method: 'POST', mode: 'no-cors', credentials: 'include'}).then(arguments[1])"
    for path in ("/api/replicas/main/vllm-0/quarantine", "/logout"):
        chromium.execute_async_script(script, live.admin_url + path)
    assert "main/vllm-0" not in live.gateway.probe_results.quarantines
    chromium.get(live.admin_url)
    assert texts(chromium, "#summary h1")


def test_an_incident_from_the_leak_to_the_release_by_keyboard(deploy, engine, chromium, caplog):
    caplog.set_level("INFO", "cachewall")
    gateway = deploy([{"url": engine.url, "name": "one"}], settings={"admin": ADMIN})
    gateway.wait_for_proofs()
    log_in(chromium, gateway)
    assert texts(chromium, "#summary.good h1") == ["All 2 tenants are apart"]

    gateway.chat("a", messages=[{"role": "user", "content": words(20)}])
    theirs = engine.seen[-1].body["messages"][0]["content"]
    generate = engine.handler
    engine.replies(completion(theirs))
    engine.probe_handler = generate  # So no probe confirms it, and the operator must act.
    assert gateway.chat("b").status_code == 502
    engine.handler = generate
    assert shows(chromium, "#summary.bad h1", "Text may have crossed")  # with no reload
    eventually(lambda: gateway.gateway.probe_results.suspicions["b"].probed)

    press(chromium, "A reply held another tenant's canary")
    assert shows(chromium, "#next", "not in quarantine")
    assert texts(chromium, "#heading dd")[3:5] == ["b", "a"]
    assert (
        "b "
        in subprocess.run(texts(chromium, "#served")[0], shell=True, cwd="/", capture_output=True, text=True).stdout
    )
    press(chromium, "Acknowledge")
    assert shows(chromium, "h1", "acknowledged")
    press(chromium, "Quarantine", confirm=True)
    assert shows(chromium, "#next", "Mend it, and then release it")
    assert gateway.chat().status_code == 503

    engine.mixes = True
    press(chromium, "Probe and release")
    assert shows(chromium, "#result.bad", "stays in quarantine")
    engine.mixes = False
    press(chromium, "Probe now")
    assert shows(chromium, "#next", "Last probe: clean", timeout=90)
    press(chromium, "Probe and release")
    assert shows(chromium, "#next", "It has ended The replica was released after a clean probe.")
    assert texts(chromium, "#command") == []
    assert "The replica was quarantined. By console at 127.0.0.1." in " ".join(texts(chromium, "#history li"))
    assert gateway.chat().status_code == 200
    assert gateway.admin("/api/status").json()["summary"]["unresolved_incidents"] == 0
    logged = {record.msg for record in caplog.records if "console at" in getattr(record, "fields", {}).get("who", "")}
    assert {"a replica was quarantined", "a replica was released", "a probe was asked for"} < logged


def test_a_managed_tenants_life(deploy, upstream, chromium, tmp_path):
    models = {"chat": {"upstream": "pool", "prices": {"input": 1}}}
    gateway = deploy(upstream.url, settings={"admin": ADMIN, "models": models})
    log_in(chromium, gateway, view="tenants")
    chromium.find_element("name", "tenant").send_keys("a b\n")
    assert shows(chromium, "#result.bad", "tenant:")
    chromium.find_element("name", "tenant").send_keys(Keys.BACKSPACE * 3 + "acme+eu@x\n")
    assert shows(chromium, "h1", "acme+eu@x")

    chromium.find_element("css selector", "#add-key input").send_keys("prod\n")
    (key,) = eventually(lambda: texts(chromium, "#result code"))
    assert shows(chromium, "#keys", "prod")
    assert call(gateway, key).status_code == 200
    Select(chromium.find_element("css selector", "#set-budget select")).select_by_visible_text("Money a month")
    chromium.find_element("id", "amount").send_keys("12.5\n")
    assert shows(chromium, "#budgets", "12.50")
    assert api(gateway, "GET", "/tenants/acme+eu@x").json()["limits"] == {"cost_per_month": 12.5}

    chromium.execute_cdp_cmd("Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(tmp_path)})
    press(chromium, "Download evidence")
    assert "acme+eu@x" in eventually(lambda: list(tmp_path.glob("evidence-*.html")))[0].read_text()
    press(chromium, "Disable", confirm=True)
    assert shows(chromium, "h1", "disabled")
    assert call(gateway, key).status_code == 403
    press(chromium, "Revoke", confirm=True)
    assert shows(chromium, "#keys", "It has no key.")
    assert call(gateway, key).status_code == 401
    changes = gateway.admin("/api/changes").json()["changes"]
    assert [change["who"] for change in changes] == ["console at 127.0.0.1"] * 5


def test_an_open_page_tells_of_failures_a_broken_policy_and_a_gateway_that_has_gone(write, upstream, chromium):
    deployment = write(upstream.url, upstream={"retries": 0}, settings={"admin": ADMIN})
    with deployment.running() as gateway:
        log_in(chromium, gateway, ADMIN_TOKEN)
        upstream.replies({}, 500)
        gateway.chat()
        (deployment.folder / "policies/b.yaml").write_text(f"tenant: b\ntiming: {json.dumps(MARKUP)}\n")
        assert shows(chromium, "#summary.bad", "The policy of b is wrong, and not in force")
        assert shows(chromium, "#problems", "b.yaml:2: timing: '<img")
        assert shows(chromium, "#summary", "Many requests for chat have failed")
        assert shows(chromium, "#traffic", "1 failed")
        assert texts(chromium, "#savings .figure") == ["unknown"]
    assert shows(chromium, "#stale", "The gateway does not answer")


def test_5000_tenants_are_paged_and_searched(deploy, upstream, chromium):
    tenants = {f"tenant-{number:04}": {"timing": "off" if number == 4321 else "auto"} for number in range(5000)}
    log_in(chromium, deploy(upstream.url, tenants=tenants, settings={"admin": ADMIN}), view="tenants")
    assert texts(chromium, "#tenants tbody th")[:2] == ["tenant-4321", "tenant-0000"]
    assert len(chromium.page_source) < 200_000
    press(chromium, "Next")
    assert shows(chromium, "#tenants tbody th", "tenant-0024")
    chromium.find_element("name", "q").send_keys("NT-123\n")
    assert shows(chromium, ".pager", "1 to 10 of 10")
