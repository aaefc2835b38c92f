"""The Grafana dashboard, whose queries a real Prometheus answers from a real gateway."""

import json
import re

import httpx
import pytest
import yaml

from charts.dashboard import PATH, dashboard
from tests.support.cluster import run
from tests.support.deployment import ADMIN, ADMIN_TOKEN
from tests.support.servers import eventually, free_port, process, program, status_of

pytestmark = pytest.mark.slow


def test_the_chart_has_the_dashboard_as_it_is_generated():
    options = [
        "-f",
        PATH.with_name("examples") / "my-vllm.yaml",
        "--set",
        "dashboard.enabled=true,admin.readToken=true",
    ]
    documents = filter(None, yaml.safe_load_all(run("helm", "template", "cachewall", PATH.parent, *options)))
    maps = {each["metadata"]["name"]: each for each in documents if each["kind"] == "ConfigMap"}
    assert json.loads(maps["cachewall-dashboard"]["data"]["cachewall.json"]) == dashboard(), (
        "python -m charts.dashboard"
    )
    assert maps["cachewall-dashboard"]["metadata"]["labels"]["grafana_dashboard"] == "1"
    assert "read-token" in maps["cachewall"]["data"]["cachewall.yaml"]


def test_every_panel_has_data_with_the_labels_of_its_legend(deploy, upstream, tmp_path, cleanup):
    tenants = {"a": {}, "b": {"limits": {"requests_per_minute": 1}}, "c": {"timing": "off"}}
    models = {"chat": {"upstream": "pool", "prices": {"input": 1}}}
    gateway = deploy(
        upstream.url, tenants=tenants, upstream={"retries": 0}, settings={"admin": ADMIN, "models": models}
    )
    assert [gateway.chat(tenant, stream=True).status_code for tenant in "abb"] == [200, 200, 429]
    upstream.replies({}, 500)
    assert gateway.chat().status_code == 502

    job = {"job_name": "gateway", "authorization": {"credentials": ADMIN_TOKEN}}
    job["static_configs"] = [{"targets": [gateway.admin_url.removeprefix("http://")]}]
    (tmp_path / "prometheus.yaml").write_text(
        yaml.safe_dump({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]})
    )
    address = f"127.0.0.1:{free_port()}"
    command = [program("prometheus", "apt install prometheus"), f"--web.listen-address={address}"]
    command += [f"--config.file={tmp_path}/prometheus.yaml", f"--storage.tsdb.path={tmp_path}/data"]
    cleanup.enter_context(process(command, tmp_path / "prometheus.log"))
    eventually(lambda: status_of(f"http://{address}/-/ready") == 200)

    def series_of(panel):
        query = re.sub(r"\$(job|namespace)", ".*", panel["targets"][0]["expr"]).replace("$__rate_interval", "1m")
        return httpx.get(f"http://{address}/api/v1/query", params={"query": query}).json()["data"]["result"]

    panels = json.loads(PATH.read_text())["panels"]
    eventually(lambda: series_of(panels[-1]), timeout=60)
    for panel in panels:
        labels = set(re.findall(r"{{(\w+)}}", panel["targets"][0]["legendFormat"]))
        assert any(labels <= series["metric"].keys() for series in series_of(panel)), panel["title"]
    figures = {panel["title"]: series_of(panel)[0]["value"][1] for panel in panels if panel["type"] == "stat"}
    assert {title: value for title, value in figures.items() if value != "0"} == {
        "Tenants exposed": "1",
        "Tenants held": "2",
    }
