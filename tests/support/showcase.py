"""A gateway with a healthy, a broken and a quarantined upstream, and a browser to look at it."""

import os
from contextlib import ExitStack, contextmanager

from selenium import webdriver

from tests.support.deployment import ADMIN, ADMIN_TOKEN, Deployment
from tests.support.engine import Engine, words
from tests.support.servers import eventually, program

HOW = "apt install chromium chromium-driver"
READ_TOKEN = "read-token-7d793037a076"
WITH_READER = ADMIN | {"read_token": {"file": "read.token"}}
PRICES = {"input": 2, "output": 8, "cache_read": 0.2}
TENANTS = {
    "acme": {},
    "globex": {"profile": "strict"},
    "initech": {"models": ["chat"], "cache": {"scope": "user"}},
    "umbrella": {"models": ["chat", "code"], "cache": {"partition": "none"}},
    "shareheld": {"models": ["chat"]},
}


def with_reader(deployment):
    """Give a deployment an admin port that has a read-only token too."""
    (deployment.folder / "read.token").write_text(READ_TOKEN)
    deployment.write_settings(admin=WITH_READER)
    return deployment


@contextmanager
def showcase(folder, extra_model="draft"):
    with ExitStack() as stack:
        healthy, broken, twin, mixing = (
            stack.enter_context(Engine(*sizes)) for sizes in ([8192, 65536], [8192, 6144], [4096], [4096])
        )
        broken.ignores_salt_on, mixing.mixes, healthy.token_s = ("/chat/completions",), True, 1e-5
        pools = {"main": {"vllm-0": healthy}, "legacy": {"fork-0": broken}, "spot": {"spot-0": twin, "spot-1": mixing}}
        upstreams = {
            name: {"kind": "vllm", "urls": [{"name": pod, "url": one.url} for pod, one in pool.items()]}
            for name, pool in pools.items()
        }
        names = zip(("chat", "code", extra_model), pools, strict=True)
        models = {model: {"upstream": name, "prices": PRICES} for model, name in names}
        deployment = Deployment(folder, None, tenants=TENANTS, settings={"upstreams": upstreams, "models": models})
        with_reader(deployment).command("probe", status=1)
        gateway = stack.enter_context(deployment.running())
        prompt = words(300)
        for tenant in ("acme", "globex") * 2:
            gateway.chat(tenant, messages=[{"role": "user", "content": prompt}])
        yield gateway


@contextmanager
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium", HOW)
    quiet = "disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
    for flag in (
        *quiet.split(),
        "headless",
        "disable-gpu",
        "window-size=1200,1150",
        *["no-sandbox"] * (os.geteuid() == 0),
    ):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver", HOW))) as driver:
        driver.implicitly_wait(10)
        yield driver


def log_in(driver, gateway, token=ADMIN_TOKEN, view=""):
    """Open a view with no session, and fill in the form that comes instead."""
    driver.execute_cdp_cmd("Network.clearBrowserCookies", {})
    driver.get(f"{gateway.admin_url}/{view}")
    field = driver.find_element("name", "token")
    driver.execute_script("window.isOldPage = true")
    field.send_keys(token + "\n")
    eventually(lambda: driver.execute_script("return !window.isOldPage && document.readyState == 'complete'"))


def resize(driver, width, *, dark=False):
    metrics = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
    driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    scheme = {"name": "prefers-color-scheme", "value": "dark" if dark else "light"}
    driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [scheme]})
