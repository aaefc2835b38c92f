import json
import os
import signal
import subprocess

import pytest
from aiohttp import web

from tests.support.auditing import KEYS
from tests.support.servers import CACHEWALL, cachewall, eventually
from tests.support.showcase import browser

NAMES = "BASE_URL API_KEY MODEL AZURE_ENDPOINT AZURE_KEY DEPLOYMENT OTHER_API_KEY OTHER_BASE_URL OTHER_MODEL"
SMALL = ["--prompt-tokens", "100"]
MARKUP = "<img src=x onerror=document.title=1>"


@pytest.fixture(autouse=True)
def no_target(monkeypatch):
    for name in NAMES.split():
        monkeypatch.delenv(name, raising=False)


def target(endpoint):
    return ["--base-url", endpoint.url, "--model", "served", "--api-key", KEYS[0], "--other-api-key", KEYS[1], *SMALL]


def test_it_shows_the_cost_and_asks_before_it_sends_a_prompt(hosted):
    for reply in ("", "n\n"):
        done = cachewall("audit", "canary", *target(endpoint := hosted()), "--n", 10, input=reply)
        assert (done.returncode, endpoint.seen) == (2, [])
    assert "about 2,480 tokens" in done.stderr and "unpatched engine" in done.stderr
    done = cachewall("audit", "canary", *target(endpoint), "--n", 10, input="y\n")
    assert done.returncode == 0 and "not a proof" in done.stdout and "echoed_own_canary" in done.stdout


@pytest.mark.parametrize(
    ("names", "path"),
    [("BASE_URL API_KEY MODEL", "/v1/chat"), ("AZURE_ENDPOINT AZURE_KEY DEPLOYMENT", "/openai/deployments/served/")],
)
def test_the_target_may_come_from_the_environment(hosted, names, path):
    given = dict(zip(names.split(), [(endpoint := hosted()).root + "/", KEYS[0], "served"], strict=True))
    env = os.environ | {"API_KEY": "for-another-service", "AZURE_KEY": "for-another-service"} | given
    done = cachewall("audit", "canary", "--n", 5, "--yes", "--json", *SMALL, env=env)
    assert json.loads(done.stdout)["verdict"] == "no evidence"
    assert all(seen.path.startswith(path) and KEYS[0] in str(seen.headers) for seen in endpoint.seen)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("all", "no default target"),
        ("neighbour --base-url http://127.0.0.1:1 --model m", "--other-api-key"),
        ("canary --samples 3", "for the check timing"),
        ("canary --base-url 127.0.0.1:1 --model m", "http://"),
        ("canary --base-url http://127.0.0.1:1 --model m --report /no/such/folder/r.html", "cannot be written"),
    ],
)
def test_bad_usage_is_refused(flags, reason):
    done = cachewall("audit", *flags.split())
    assert done.returncode == 2 and reason in done.stderr


def test_ctrl_c_keeps_what_was_gathered(hosted):
    command = [*CACHEWALL, "audit", "timing", *target(endpoint := hosted()), "--yes", "--json", "--samples", "9999"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        eventually(lambda: len(endpoint.seen) > 60)
        child.send_signal(signal.SIGINT)
        result = json.loads(child.communicate(timeout=60)[0])
    assert (child.returncode, result["verdict"]) == (3, "inconclusive") and "interrupted" in result["summary"]
    assert result["calls"] >= 59 and result["tests"]


def test_no_output_has_a_key_and_the_endpoints_text_stays_text(hosted, tmp_path):
    (endpoint := hosted()).shares = True
    generate = endpoint.handler

    async def indiscreet(request, body):
        if len(endpoint.seen) % 50 == 0:
            return web.json_response({"error": {"message": f"{MARKUP} \x1b[2J {KEYS}"}}, status=400)
        reply = await generate(request, body)
        if not body.get("stream"):
            reply.text = json.dumps(json.loads(reply.text) | {f"{MARKUP}\x1b[2J {KEYS[1]} time": 1})
        return reply

    endpoint.handler, report = indiscreet, tmp_path / "report.html"
    flags = ["audit", "all", *target(endpoint), "--n", 10, "--samples", 20, "--trials", 8, "--yes", "--report", report]
    for done in (cachewall(*flags), cachewall(*flags, "--json")):
        shown = done.stdout + done.stderr + report.read_text()
        assert done.returncode == 1 and MARKUP in done.stdout and "\x1b" not in done.stdout
        assert "[key]" in shown and not any(key in shown for key in KEYS)
    with browser() as page:
        page.get(report.as_uri())
        text = page.find_element("tag name", "body").text
        assert MARKUP in text and "What to do." in text and page.title == "Prompt cache audit"
        assert page.execute_script("return [...document.images].map(one => one.naturalWidth > 0)") == [True, True]
        assert page.execute_script("return performance.getEntriesByType('resource').length") == 0
