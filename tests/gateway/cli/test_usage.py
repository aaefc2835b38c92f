import csv
import io
import time

import pytest

from cachewall.state.records import day_of

FORMULA = '=HYPERLINK("x");@SUM(1)'


@pytest.fixture
def used(write, upstream):
    models = {name: {"upstream": "pool", "prices": {"input": 0.15, "output": 0.6}} for name in ("chat", FORMULA)}
    deployment = write(upstream.url, settings={"models": models})
    with deployment.running() as gateway:
        deployment.request_id = gateway.chat().headers["x-request-id"]
        gateway.chat("b", model=FORMULA)
    return deployment


def test_usage_as_a_table_as_json_and_as_csv(used):
    assert used.command("usage").splitlines()[-1].split()[:2] == ["total", "2"]
    (row,) = used.command("usage", "--json", "--tenant", "a", "--since", day_of(time.time() - 3600)[:7])["usage"]
    assert (row["model"], row["cache_read_tokens"], row["cost"]) == ("chat", 64, 0.0000162)
    rows = list(csv.DictReader(io.StringIO(used.command("usage", "--csv"))))
    assert (rows[0]["cost"], rows[1]["model"]) == ("0.0000162", "'=HYPERLINK(\"x\");'@SUM(1)")


def test_request_records_and_windows(used):
    first, _ = used.command("usage", "--requests", "--json", "--since", "1h")["requests"]
    assert (first["id"], first["tenant"], first["status"]) == (used.request_id, "a", 200)
    assert first["replica"].startswith("pool/127.0.0.1:")
    assert first["started"] <= first["first_byte"] <= first["ended"]
    assert "No usage" in used.command("usage", "--until", "2020-01-31")
    assert "not a time" in used.command("usage", "--since", "last week", status=2)
