"""A gateway with a healthy, a broken and a quarantined upstream, and a browser to look at it."""

import os
from contextlib import ExitStack, contextmanager

from selenium import webdriver

from tests.support.deployment import ADMIN, ADMIN_TOKEN, Deployment
from tests.support.engine import Engine, words
from tests.support.servers import program

HOW = "apt install chromium chromium-driver"
TENANTS = {
    "acme": {},
    "globex": {"profile": "strict"},
    "initech": {"models": ["chat"], "cache": {"scope": "user"}},
    "umbrella": {"models": ["chat", "code"], "cache": {"partition": "none"}},
}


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
        models = {model: {"upstream": name} for model, name in zip(("chat", "code", extra_model), pools, strict=True)}
        deployment = Deployment(
            folder, None, tenants=TENANTS, settings={"upstreams": upstreams, "models": models, "admin": ADMIN}
        )
        deployment.command("probe", status=1)
        gateway = stack.enter_context(deployment.running())
        for tenant in ("acme", "globex") * 2:
            gateway.chat(tenant, messages=[{"role": "user", "content": words(300)}])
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


def log_in(driver, gateway, token=ADMIN_TOKEN):
    driver.get(gateway.admin_url)
    driver.find_element("name", "token").send_keys(token + "\n")
