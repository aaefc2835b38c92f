"""`cachewall audit` as a user runs it: consent, the environment, Ctrl-C and what it prints."""

import json
import signal
import subprocess

import pytest
from aiohttp import web

from tests.support.auditing import KEYS
from tests.support.in_process import cachewall_in_process
from tests.support.servers import CACHEWALL, cachewall, eventually
from tests.support.showcase import browser

pytestmark = pytest.mark.slow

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
    endpoint = hosted()
    for reply in ("", "n\n"):
        done = cachewall_in_process("audit", "canary", *target(endpoint), "--n", 10, input=reply)
        assert (done.returncode, endpoint.seen) == (2, [])
    assert "about 2,480 tokens" in done.stderr
    assert "unpatched engine" in done.stderr
    done = cachewall("audit", "canary", *target(endpoint), "--n", 10, input="y\n")
    assert done.returncode == 0
    assert "not a proof" in done.stdout
    assert "echoed_own_canary" in done.stdout


@pytest.mark.parametrize(
    ("names", "path"),
    [("BASE_URL API_KEY MODEL", "/v1/chat"), ("AZURE_ENDPOINT AZURE_KEY DEPLOYMENT", "/openai/deployments/served/")],
)
def test_the_target_may_come_from_the_environment(hosted, monkeypatch, names, path):
    endpoint = hosted()
    monkeypatch.setenv("API_KEY", "for-another-service")
    monkeypatch.setenv("AZURE_KEY", "for-another-service")
    for name, value in zip(names.split(), [endpoint.root + "/", KEYS[0], "served"], strict=True):
        monkeypatch.setenv(name, value)
    done = cachewall_in_process("audit", "canary", "--n", 5, "--yes", "--json", *SMALL)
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
    done = cachewall_in_process("audit", *flags.split())
    assert done.returncode == 2
    assert reason in done.stderr


def test_ctrl_c_keeps_what_was_gathered(hosted):
    endpoint = hosted()
    command = [*CACHEWALL, "audit", "timing", *target(endpoint), "--yes", "--json", "--samples", "9999"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        eventually(lambda: len(endpoint.seen) > 60)
        child.send_signal(signal.SIGINT)
        result = json.loads(child.communicate(timeout=60)[0])
    assert (child.returncode, result["verdict"]) == (3, "inconclusive")
    assert "interrupted" in result["summary"]
    assert result["calls"] >= 59
    assert result["tests"]


def test_no_output_has_a_key_and_the_endpoints_text_stays_text(hosted, tmp_path):
    endpoint = hosted()
    endpoint.shares = True
    generate = endpoint.handler

    async def indiscreet(request, body):
        if len(endpoint.seen) % 50 == 0:
            return web.json_response({"error": {"message": f"{MARKUP} \x1b[2J {KEYS}"}}, status=400)
        reply = await generate(request, body)
        if not body.get("stream"):
            reply.text = json.dumps(json.loads(reply.text) | {f"{MARKUP}\x1b[2J {KEYS[1]} time": 1})
        return reply

    endpoint.handler = indiscreet
    report = tmp_path / "report.html"
    flags = ["audit", "all", *target(endpoint), "--n", 10, "--samples", 20, "--trials", 8, "--yes", "--report", report]
    for done in (cachewall(*flags), cachewall_in_process(*flags, "--json")):
        shown = done.stdout + done.stderr + report.read_text()
        assert done.returncode == 1
        assert MARKUP in done.stdout
        assert "\x1b" not in done.stdout
        assert "[key]" in shown
        assert not any(key in shown for key in KEYS)
    with browser() as page:
        page.get(report.as_uri())
        text = page.find_element("tag name", "body").text
        assert MARKUP in text
        assert "What to do." in text
        assert page.title == "Prompt cache audit"
        assert page.execute_script("return [...document.images].map(one => one.naturalWidth > 0)") == [True, True]
        assert page.execute_script("return performance.getEntriesByType('resource').length") == 0


@pytest.mark.parametrize(
    ("more", "reason"),
    [
        (["--api-key", "wrong-key"], "The endpoint refused a key"),
        (["--other-api-key", "wrong-key"], "The endpoint refused a key"),
        (["--budget-tokens", "3000"], "It was cut short: the budget ran out"),
    ],
    ids=["the first key", "the other key", "the budget"],
)
def test_the_report_of_a_failed_run_says_so_first(hosted, tmp_path, more, reason):
    report = tmp_path / "report.html"
    endpoint = hosted()
    answer = endpoint.handler

    async def unless_wrong_key(request, body):
        if request.headers["authorization"].endswith("wrong-key"):
            return web.json_response({"error": {"message": "Incorrect API key provided."}}, status=401)
        return await answer(request, body)

    endpoint.handler = endpoint.probe_handler = unless_wrong_key
    sizes = ["--trials", 5, "--samples", 10, "--n", 10, "--context-tokens", 512]
    done = cachewall_in_process("audit", "all", *target(endpoint), *sizes, "--yes", "--report", report, *more)
    assert done.stdout.startswith(f"The run failed. {reason}")
    with browser() as page:
        page.get(report.as_uri())
        assert page.find_element("css selector", "h1 + p").text.startswith(f"The run failed. {reason}")
        verdict = page.find_element("id", "verdicts").text
    assert "no evidence" not in verdict
    assert "control" not in verdict
