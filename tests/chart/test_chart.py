import base64
import json
import os
import re
import ssl
import subprocess
import sys
from contextlib import suppress

import httpx
import pytest
import yaml

from cachewall.config.policy import BUILT_IN_PROFILES, ApiKey
from cachewall.config.policy_files import read_policy_file
from cachewall.config.scanner import read_content
from cachewall.tenants.keys import hash_key
from charts.schema import CHART, schema
from tests.support.auditing import Hosted
from tests.support.clouds import REGION, Bedrock, Vertex, assumed_role
from tests.support.cluster import api_server, run
from tests.support.deployment import ADMIN, Caller, key_of
from tests.support.manual import ROOT, examples, run_example
from tests.support.network import Authority
from tests.support.provider import ANSWER
from tests.support.redis import RedisServer
from tests.support.servers import CACHEWALL, cachewall, eventually, free_port, process, program, status_of
from tests.support.standin import StandIn

pytestmark = pytest.mark.slow

EXAMPLES = {path.stem: path for path in sorted((CHART / "examples").glob("*.yaml"))}
KEYED = ["--set", f"tenants.acme.api_keys={{{hash_key(key_of('acme'))}}}"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("cluster")) as started:
        for kind in ("ServiceMonitor", "PrometheusRule"):
            anything = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
            names, versions = (
                {"kind": kind, "plural": f"{kind.lower()}s"},
                [{"name": "v1", "served": True, "storage": True, "schema": anything}],
            )
            spec = {"group": "monitoring.coreos.com", "scope": "Namespaced", "names": names, "versions": versions}
            metadata = {"name": f"{names['plural']}.{spec['group']}"}
            started.create(
                {
                    "apiVersion": "apiextensions.k8s.io/v1",
                    "kind": "CustomResourceDefinition",
                    "metadata": metadata,
                    "spec": spec,
                }
            )
        yield started


def rendered(example, *flags):
    documents = yaml.safe_load_all(run("helm", "template", "cachewall", CHART, "-f", EXAMPLES[example], *flags))
    return {(one["kind"], one["metadata"]["name"]): one for one in documents if one}


def secret_of(space, name):
    return {key: base64.b64decode(value).decode() for key, value in space.get("secret", name)["data"].items()}


def as_on_a_node(space, pod, root, moved):
    """Lay out the pod's volumes under `root`, and return its arguments and variables. `moved` replaces addresses."""

    def local(text):
        for pattern, replacement in moved.items():
            text = re.sub(pattern, replacement, text)
        return text

    (container,), env = pod["containers"], {}
    for volume in pod.get("volumes", ()):
        mount = next(mount for mount in container["volumeMounts"] if mount["name"] == volume["name"])
        assert "subPath" not in mount
        (folder := root / mount["mountPath"].lstrip("/")).mkdir(parents=True)
        for source in volume.get("projected", {}).get("sources", [volume]):
            files = space.get("configmap", source["configMap"]["name"]).get("data", {}) if "configMap" in source else {}
            if "secret" in source:
                files = secret_of(space, source["secret"]["secretName"])
            if token := source.get("serviceAccountToken"):
                files = {token["path"]: "token-of-the-pod"}
            for name, text in files.items():
                (folder / name).write_text(local(text))
    for variable in container.get("env", ()):
        named = variable.get("valueFrom", {}).get("secretKeyRef")
        value = secret_of(space, named["name"])[named["key"]] if named else variable["value"]
        env[variable["name"]] = local(re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], value))
    return [f"{root}{argument}" if argument.startswith("/") else argument for argument in container["args"]], env


@pytest.mark.parametrize("example", sorted(EXAMPLES.keys() - {"bedrock-and-vertex"}))
def test_each_example_installs_upgrades_rolls_back_and_serves(cluster, example, provider, tmp_path, cleanup):
    space, values = cluster.restricted(example), ["-f", EXAMPLES[example], *KEYED]
    space.helm("install", "cachewall", CHART, *values)
    secrets, before = secret_of(space, "cachewall"), space.get("deployment", "cachewall")["spec"]["template"]
    space.helm("upgrade", "cachewall", CHART, *values, "--set", "drainSeconds=600,tenants.initech.timing=always")
    assert "initech.yaml" in space.get("configmap", "cachewall-tenants")["data"]
    assert space.get("deployment", "cachewall")["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] > 600
    assert secret_of(space, "cachewall") == secrets
    space.helm("rollback", "cachewall", 1)
    assert (space.get("deployment", "cachewall")["spec"]["template"], secret_of(space, "cachewall")) == (
        before,
        secrets,
    )

    hook = yaml.safe_load(space.helm("get", "hooks", "cachewall"))
    for workload in space.get("deployments,statefulsets")["items"]:
        claims = [
            {"name": one["metadata"]["name"], "emptyDir": {}}
            for one in workload["spec"].get("volumeClaimTemplates", ())
        ]
        spec = workload["spec"]["template"]["spec"]
        space.create(hook | {"spec": spec | {"volumes": [*spec.get("volumes", ()), *claims]}}, "--dry-run=server")
    space.create(hook, "--dry-run=server")
    assert "restricted" in space.create(
        hook | {"spec": hook["spec"] | {"hostPID": True}}, "--dry-run=server", fails=True
    )

    redis = cleanup.enter_context(RedisServer(tmp_path, "--requirepass", secrets["redis-password"]))
    space.kubectl(
        "create", "secret", "generic", "providers", "--from-literal=azure=key-1", "--from-literal=anthropic=key-2"
    )
    space.kubectl(
        "create",
        "secret",
        "generic",
        "redis",
        f"--from-literal=url=redis://:{secrets['redis-password']}@127.0.0.1:{redis.port}",
    )
    address = f"127.0.0.1:{free_port()}"
    moved = {
        r"https?://[^/\s]+": provider.root,
        "0.0.0.0:8080": address,
        "0.0.0.0:8081": "127.0.0.1:0",
        "cachewall-redis:6379": f"127.0.0.1:{redis.port}",
    }
    args, env = as_on_a_node(space, before["spec"], tmp_path / "node", moved)
    cleanup.enter_context(process([*CACHEWALL, *args], tmp_path / "gateway.log", env=os.environ | env))
    eventually(lambda: status_of(f"http://{address}/readyz") == 200)
    with Caller(f"http://{address}", None) as gateway:
        provider.replies({"choices": [{"message": {"content": "Through."}}]})
        assert "Through." in gateway.chat("acme").text and gateway.chat("initech").status_code == 401
    subprocess.run([sys.executable, *hook["spec"]["containers"][0]["command"][1:], address], check=True)


def test_the_example_for_the_clouds_signs_in_with_the_pods_identity_and_serves_tls(cluster, tmp_path, cleanup):
    bedrock, vertex, aws, google = map(cleanup.enter_context, (Bedrock(), Vertex(), StandIn(), StandIn()))
    aws.replies(assumed_role())
    google.replies({"access_token": "federated", "expires_in": 3600})
    vertex.tokens = {"federated"}
    token = tmp_path / "node/cachewall/identity/token"
    federation = {
        "type": "external_account",
        "audience": "//iam.googleapis.com/projects/123456789/locations/global/workloadIdentityPools/eks/providers/prod",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": google.url + "/token",
        "credential_source": {"file": str(token)},
    }
    authority = Authority(tmp_path)
    own = authority.issue("own")

    space = cluster.restricted("clouds")
    space.kubectl("create", "secret", "generic", "google", f"--from-literal=credentials.json={json.dumps(federation)}")
    space.kubectl("create", "secret", "tls", "own", "--cert", own["cert"], "--key", own["key"])
    changes = f"tls.secret=own,config.upstreams.bedrock.region={REGION}"
    space.helm("install", "cachewall", CHART, "-f", EXAMPLES["bedrock-and-vertex"], *KEYED, "--set", changes)
    assert "eks.amazonaws.com/role-arn" in space.get("serviceaccount", "cachewall")["metadata"]["annotations"]
    pod = space.get("deployment", "cachewall")["spec"]["template"]["spec"]
    assert pod["containers"][0]["readinessProbe"]["httpGet"]["scheme"] == "HTTPS"

    address = f"127.0.0.1:{free_port()}"
    moved = {
        r"https://bedrock\S+": bedrock.root,
        r"https://aiplatform\S+": vertex.url,
        "0.0.0.0:8080": address,
        "0.0.0.0:8081": "127.0.0.1:0",
    }
    args, env = as_on_a_node(space, pod, tmp_path / "node", moved)
    env |= {  # EKS adds the first two to the pod.
        "AWS_ROLE_ARN": "arn:aws:iam::123456789012:role/cachewall",
        "AWS_WEB_IDENTITY_TOKEN_FILE": str(token),
        "AWS_ENDPOINT_URL_STS": aws.root,
    }
    log = tmp_path / "gateway.log"
    cleanup.enter_context(process([*CACHEWALL, *args], log, env=os.environ | env))
    trusting = httpx.Client(base_url=f"https://{address}", verify=ssl.create_default_context(cafile=authority.path))
    gateway = cleanup.enter_context(trusting)

    def is_ready():
        with suppress(httpx.ConnectError):
            return gateway.get("/readyz").status_code == 200

    eventually(is_ready)
    for model, cloud in (("claude", bedrock), ("gemini", vertex)):
        body = {"model": model, "messages": [{"role": "user", "content": f"Hello, {model}"}], "max_tokens": 9}
        reply = gateway.post("/v1/chat/completions", json=body, headers={"authorization": f"Bearer {key_of('acme')}"})
        assert reply.json()["choices"][0]["message"]["content"] == ANSWER
        assert any(f"Hello, {model}" in prompt for prompt in cloud.prompts)
    assert b"token-of-the-pod" in aws.seen[0].raw
    assert b"token-of-the-pod" in google.seen[0].raw
    hook = yaml.safe_load(space.helm("get", "hooks", "cachewall"))
    subprocess.run([sys.executable, *hook["spec"]["containers"][0]["command"][1:], address], check=True)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("tls.secret=own,serviceMonitor.enabled=true", "tls.serverName"),
        ("replicaCount=2", "need Redis"),
        ("autoscaling.enabled=true", "need Redis"),
        ("image.repository=", "no image is published"),
        ("backend.enabled=false", "no model to serve"),
        ("redis.enabled=true,redis.url=redis://r", "choose one"),
        ("redis.url=redis+sentinel://s/main?sentinel_password=p", "holds a password"),
        ("config.models.x.upstream=nowhere", "nowhere"),
        ("tenants.acme.models={chat,nothing}", "nothing"),
        ("audit.enabled=true", "audit.keysSecret"),
        ("tenants.acme.api_keys={sk-plain}", "never a key itself"),
        ("tenants.acme.api_keys[0].hash=sk-plain", "never a key itself"),
        ("tenants.acme.limits.cost_per_day=5,tenants.acme.models={chat}", "has no prices"),
        ("admin.allowFrom[0].podSelector.matchLabels.app=x,networkPolicy.enabled=false", "needs networkPolicy"),
        ("config.webhook.secret.file=../keys/hooks/key", "secretMounts"),
        ("securityContext.runAsUser=0", "runAsUser"),
        ("replicaCont=1", "replicaCont"),
        ("backend.cache.sise=1Gi", "sise"),
        ("tenants.acme.cache.scop=user", "scop"),
        ("tenants.acme.timing=sometimes", "always"),
        ("config.listen=x", "listen"),
    ],
)
def test_values_that_cannot_work_fail_with_the_reason(change, reason):
    assert reason in run("helm", "template", CHART, "-f", EXAMPLES["bundled-backend-gpu"], "--set", change, fails=True)


def test_the_backend_has_its_gpu_its_own_addresses_and_a_fence():
    objects = rendered("bundled-backend-gpu")
    (container,) = objects["StatefulSet", "cachewall-backend"]["spec"]["template"]["spec"]["containers"]
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 1}
    options = subprocess.run([*CACHEWALL, "backend", "--help"], capture_output=True, text=True).stdout
    assert all(argument in options for argument in container["args"] if argument.startswith("--"))
    urls = yaml.safe_load(objects["ConfigMap", "cachewall"]["data"]["cachewall.yaml"])["upstreams"]["backend"]["urls"]
    assert [one["url"] for one in urls] == [
        f"http://cachewall-backend-{i}.cachewall-backend.default.svc:8000/v1" for i in (0, 1)
    ]
    (rule,) = objects["NetworkPolicy", "cachewall-backend"]["spec"]["ingress"]
    assert rule["from"] == [{"podSelector": objects["Deployment", "cachewall"]["spec"]["selector"]}]


def test_split_serving_installs_with_its_channel_fenced(cluster):
    space = cluster.restricted("split")
    space.helm("install", "cachewall", CHART, "-f", EXAMPLES["bundled-backend-gpu"], "--set=backend.prefill.replicas=3")
    decode, prefill = (space.get("statefulset", f"cachewall-{name}")["spec"] for name in ("backend", "prefill"))
    decoding, prefilling = (one["template"]["spec"]["containers"][0] for one in (decode, prefill))
    urls = (f"--prefill http://cachewall-prefill-{i}.cachewall-prefill.split.svc:8000/v1" for i in range(3))
    assert " ".join(decoding["args"]).endswith(" ".join(["--role decode", *urls])) and prefill["replicas"] == 3
    assert prefilling["args"][-2:] == ["--role", "prefill"] and "status.podIP" in str(prefilling["env"])
    fence = space.get("networkpolicy", "cachewall-prefill")["spec"]
    assert (fence["podSelector"], fence["ingress"]) == (
        prefill["selector"],
        [{"from": [{"podSelector": decode["selector"]}]}],
    )


def test_the_audit_job_installs_and_its_arguments_find_a_leak(cluster, cleanup):
    (endpoint := cleanup.enter_context(Hosted())).shares, space = True, cluster.restricted("audit")
    job = "enabled=true image.repository=audit model=served keysSecret=keys check=neighbour args={--prompt-tokens,100}"
    values = [f"--set=audit.{value}" for value in (*job.split(), f"baseUrl={endpoint.url}")]
    space.helm("install", "cachewall", CHART, "-f", EXAMPLES["my-vllm"], *values)
    space.kubectl(
        "create", "secret", "generic", "keys", "--from-literal=api-key=one", "--from-literal=other-api-key=two"
    )
    pod = space.get("cronjob", "cachewall-audit")["spec"]["jobTemplate"]["spec"]["template"]["spec"]
    args, env = as_on_a_node(space, pod, None, {})
    done = cachewall(*args, env=os.environ | env)
    assert (done.returncode, json.loads(done.stdout)["verdict"]) == (1, "leak")


def test_a_large_number_reaches_the_backend_as_it_was_written(tmp_path):
    (tmp_path / "more.yaml").write_text(
        "{ipv6: true, tolerations: [{operator: Exists}], backend: {args: [--kv-tokens, 1000000]}}"
    )
    objects = rendered("bundled-backend-gpu", "-f", tmp_path / "more.yaml", "--set", "redis.enabled=true")
    backend, redis = (
        objects["StatefulSet", f"cachewall-{name}"]["spec"]["template"]["spec"] for name in ("backend", "redis")
    )
    assert {"1000000", "::"} < set(backend["containers"][0]["args"]) and redis["tolerations"] == [
        {"operator": "Exists"}
    ]


def test_existing_objects_replace_the_charts_own():
    objects = rendered(
        "bundled-backend-gpu",
        "--set",
        "existingSecret=mine,existingTenantConfigMaps={more},persistence.existingClaim=disk",
    )
    volumes = str(objects["Deployment", "cachewall"]["spec"]["template"]["spec"]["volumes"])
    assert all(name in volumes for name in ("'mine'", "'more'", "'disk'"))
    assert not {"Secret", "PersistentVolumeClaim"} & {kind for kind, _ in objects}


def test_reused_values_may_lack_the_sections_that_the_first_chart_lacked():
    """`helm upgrade --reuse-values` takes the installed chart's defaults in place of this one's."""
    lacking = "--set=tls=null,admin=null,dashboard=null,serviceAccount.tokenAudience=null"
    for example in ("azure-and-anthropic", "my-vllm"):
        assert rendered(example, lacking, "--set=existingSecret=mine") == rendered(example, "--set=existingSecret=mine")


def test_the_alerts_pass_promtool_and_name_metrics_that_exist(tmp_path, deploy, upstream):
    (tmp_path / "rules.yaml").write_text(
        snapshot := yaml.safe_dump(rendered("my-vllm")["PrometheusRule", "cachewall"]["spec"])
    )
    subprocess.run(
        [program("promtool", "apt install prometheus"), "check", "rules", tmp_path / "rules.yaml"], check=True
    )
    gateway = deploy(upstream.url, settings={"admin": ADMIN})
    gateway.chat()
    gateway.deployment.command("quarantine", "pool")
    gateway.deployment.write_policy("b", timing="sometimes")
    eventually(
        lambda: all(name in gateway.admin("/metrics").text for name in set(re.findall(r"cachewall_\w+", snapshot)))
    )


def test_the_chart_lints_and_its_schema_is_current():
    run("helm", "lint", "--strict", CHART, "-f", EXAMPLES["my-vllm"])
    assert (CHART / "values.schema.json").read_text() == schema(), "run: python -m charts.schema"


def test_the_manuals_install_line(cluster):
    """The lines round it need a container engine."""
    space = cluster.restricted("manual")
    [line] = [line for line in examples("docs/kubernetes.md", "sh")[0].splitlines() if line.startswith("helm install")]
    env = os.environ | {"KUBECONFIG": str(space.kubeconfig), "HELM_NAMESPACE": "manual"}
    run_example(line, {"REGISTRY": "registry.example.com"}, cwd=ROOT, env=env)
    [container] = space.get("deployment", "cachewall")["spec"]["template"]["spec"]["containers"]
    assert container["image"] == "registry.example.com/cachewall:0.2.0"


@pytest.mark.parametrize(
    ("values", "limit"),
    [
        ("workers=1", "2048Mi"),
        ("workers=3", "6144Mi"),
        ("workers=2,config.memory.total_bytes=268435456", "2560Mi"),
        ("workers=1,config.max_body_bytes=67108864", "3072Mi"),
        ("workers=1,config.hold.total_bytes=1073741824", "2560Mi"),
        ("workers=3,resources.limits.memory=2Gi", "2Gi"),
        ("resources.limits=null", None),
    ],
)
def test_the_memory_limit_follows_from_the_budget_unless_it_is_given(values, limit):
    deployment = rendered(next(iter(EXAMPLES)), "--set", "redis.enabled=true", "--set", values)[
        "Deployment", "cachewall"
    ]
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    assert container["resources"].get("limits", {}).get("memory") == limit


def test_named_keys_and_budgets_install_and_the_admin_port_opens_only_to_those_named(cluster, tmp_path):
    peer = {"podSelector": {"matchLabels": {"app": "sign-up"}}}
    key = {"hash": hash_key("key"), "name": "ci", "expires": "2999-06-30"}
    values = {
        "admin": {"allowFrom": [peer]},
        "config": {"models": {"chat": {"prices": {"input": 1}}}},
        "tenants": {"acme": {"enabled": False, "api_keys": [key], "limits": {"cost_per_day": 0.5}}},
    }
    (tmp_path / "values.yaml").write_text(yaml.safe_dump(values))
    space = cluster.restricted("managed")
    space.helm("install", "cachewall", CHART, "-f", EXAMPLES["bundled-backend-gpu"], "-f", tmp_path / "values.yaml")
    for_tenants, for_admin = space.get("networkpolicy", "cachewall-admin")["spec"]["ingress"]
    assert ("from" in for_tenants, for_tenants["ports"][0]["port"]) == (False, "http")
    assert (for_admin["from"], for_admin["ports"][0]["port"]) == ([peer], "admin")
    assert space.get("service", "cachewall-admin")["spec"]["type"] == "ClusterIP"

    text = space.get("configmap", "cachewall-tenants")["data"]["acme.yaml"]
    policy = read_policy_file(tmp_path, "acme.yaml", text.encode(), BUILT_IN_PROFILES, read_content).policy
    assert (policy.enabled, policy.api_keys, policy.limits.cost_per_day) == (False, (ApiKey(**key),), 0.5)
