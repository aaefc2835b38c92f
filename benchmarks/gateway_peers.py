"""Starting the servers of the gateway's benchmarks: nginx as the upstream, and each gateway with one worker."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import psutil

from cachewall.state.tenant_records import KeyRecord, TenantRecord
from cachewall.tenants.keys import hash_key
from cachewall.tenants.managed.transfer import export_tenants
from tests.support.deployment import ADMIN, Deployment, key_of
from tests.support.redis import RedisServer
from tests.support.servers import CACHEWALL, eventually, free_port, process, program, status_of
from tests.support.standin import USAGE, chunk, completion

PEERS_FOLDER = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "cachewall-peers"
STREAM_CHUNKS = 200
# The limits are enforced, but never reached.
LIMITS = {"requests_per_minute": 10**9, "tokens_per_minute": 10**13, "concurrency": 10_000}

_INSTALL_NGINX = "apt install nginx-light libnginx-mod-http-echo wrk"
# What LiteLLM downloads at start, unless it is told to use its own copy.
_LITELLM_DOWNLOADS = (
    "MODEL_COST_MAP",
    "ANTHROPIC_BETA_HEADERS",
    "AUTOROUTER_PRESETS",
    "BLOG_POSTS",
    "POLICY_TEMPLATES",
)
_STREAM_OPENING = "default_type text/event-stream; echo_read_request_body;"
_PYTHON_PEERS = {"litellm": "litellm[proxy]==1.108.22", "vllm-router": "vllm-router==0.1.17"}
_PORTKEY_PACKAGE = {
    "dependencies": {"@portkey-ai/gateway": "1.15.2"},
    "overrides": {"hono": "4.9.7", "@hono/node-server": "1.13.5"},  # Portkey cannot stream with later versions.
}


class RunningServer(NamedTuple):
    """A server that is ready for requests."""

    url: str
    headers: dict[str, str]  # for each request; `%d` stands for the number of a tenant
    pids: list[int]
    ready_seconds: float

    def cpu_seconds(self) -> float:
        """Return the processor time that its processes have used so far."""
        times = [member.cpu_times() for member in self._processes()]
        return sum(used.user + used.system for used in times)

    def megabytes(self) -> float:
        """Return the resident memory of its processes."""
        return sum(member.memory_info().rss for member in self._processes()) / 1e6

    def _processes(self) -> list[psutil.Process]:
        processes = []
        for pid in self.pids:
            parent = psutil.Process(pid)
            processes += [parent, *parent.children(recursive=True)]
        return processes


class Recorded(NamedTuple):
    """A real client's request, and the stream that answered it."""

    path: str
    headers: dict[str, str]
    body: dict
    reply: str


def read_recorded(file: Path) -> Recorded:
    """Return the first exchange that a trial of an agent recorded, without its credential and its framing."""
    first = json.loads(file.read_text())[0]
    left_out = ("x-api-key", "authorization", "host", "content-length", "connection", "accept-encoding")
    headers = {name: value for name, value in first["headers"].items() if name not in left_out}
    return Recorded(first["path"], headers, first["body"], first["reply"])


def location_for(recorded: Recorded) -> str:
    """Return the directives with which the upstream sends a recorded stream under `/recorded`."""
    quoted = recorded.reply.replace("\\", "\\\\").replace("'", "\\'")
    events = "".join(map(_echo, quoted.strip().split("\n\n")))
    return f"location /recorded/ {{ {_STREAM_OPENING} {events} }}"


def install_peers() -> None:
    """Install LiteLLM, vLLM's router and Portkey into `PEERS_FOLDER`, unless they are there."""
    for name, requirement in _PYTHON_PEERS.items():
        venv = PEERS_FOLDER / name
        if not (venv / "bin" / name).exists():
            subprocess.run([sys.executable, "-m", "venv", venv], check=True)
            subprocess.run([venv / "bin/pip", "install", "-q", requirement], check=True)
    if not (PEERS_FOLDER / "node_modules/@portkey-ai/gateway").exists():
        (PEERS_FOLDER / "package.json").write_text(json.dumps(_PORTKEY_PACKAGE))
        npm = program("npm", "install Node.js")
        subprocess.run([npm, "install", "--ignore-scripts"], cwd=PEERS_FOLDER, check=True)


def start_upstream(stack: ExitStack, folder: Path, directives: str = "") -> str:
    """Start nginx as an upstream with fixed replies, and return its URL.

    Under `/whole` it answers at once, under `/stream` it flushes each event by itself, and under `/slow` it sends one
    event a second. `directives` go into its `server` block.
    """
    common = {"object": "chat.completion.chunk", "model": "served"}
    words = [" The", " lazy", " dog", " sleeps", "."] * (STREAM_CHUNKS // 5)
    word_events = [_echo_event(json.dumps(chunk(word, **common))) for word in words]
    finish = json.dumps(chunk(finish="stop", **common))
    usage = json.dumps(chunk(**common) | {"choices": [], "usage": USAGE})
    ending = _echo_event(finish) + _echo_event(usage) + _echo_event("[DONE]")
    whole = json.dumps(completion("The lazy dog sleeps. " * 10, object="chat.completion"))
    locations = f"""
        location /whole/ {{ default_type application/json; echo_read_request_body; echo '{whole}'; }}
        location /stream/ {{ {_STREAM_OPENING} {"".join(word_events)} {ending} }}
        location /slow/ {{ {_STREAM_OPENING} {"echo_sleep 1;".join(word_events[:60])} {ending} }}
        location ~ /(tokenize|models|metrics|version)$ {{ return 404; }}
        location ~ /health$ {{ return 200; }}"""
    return _start_nginx(stack, folder, "upstream", directives + locations).url


def start_plain_proxy(stack: ExitStack, folder: Path, upstream_url: str) -> RunningServer:
    """Start nginx as a proxy that reads nothing of a request. No gateway can be faster."""
    address, _, path = upstream_url.removeprefix("http://").partition("/")
    pool = f"upstream pool {{ server {address}; keepalive 64; keepalive_requests 1000000; }}"
    location = f"""
        location /v1/ {{
            proxy_http_version 1.1; proxy_set_header Connection ""; proxy_buffering off;
            proxy_pass http://pool/{path}/;
        }}"""
    return _start_nginx(stack, folder, "proxy", location, pool)


def import_tenants(deployment: Deployment, count: int) -> None:
    """Put tenants in the store, each with a key and with limits of its own. They are not held."""
    records = [
        TenantRecord(
            tenant=f"t{number}",
            incarnation=f"{number:016x}",
            created=0,
            changed=0,
            policy={"timing": "off", "limits": LIMITS | {"concurrency": 10_000 + number}},
            keys=(KeyRecord(hash_key(key_of(f"t{number}")), "first", created=0),),
        )
        for number in range(count)
    ]
    path = deployment.folder / "tenants.json"
    path.write_bytes(export_tenants(records))
    deployment.command("tenant", "import", path)


def start_cachewall(
    stack: ExitStack,
    folder: Path,
    upstream_url: str,
    *,
    tenants: int = 2,
    managed: bool = False,
    redis: bool = False,
    first_tenants_url: str = "",
    chat_only: bool = False,
) -> RunningServer:
    """Start cachewall with a salt, a planted canary, the scan, the door, limits, the ledger, metrics and the log.

    With `redis`, Redis's processor time and memory count as the gateway's. With `first_tenants_url`, the first tenant
    has an upstream of its own there. With `chat_only`, the other dialects are translated. With `managed`, the tenants
    are in the store.
    """
    port = free_port()
    model = {"upstream": "pool", "name": "served", "context_tokens": 10**8, "prices": {"input": 1}}
    if chat_only:
        model["dialects"] = ["chat"]
    settings = {"listen": f"127.0.0.1:{port}", "admin": ADMIN, "state": "state", "models": {"chat": model}}
    redis_pids = []
    if redis:
        server = stack.enter_context(RedisServer(folder))
        settings["state"] = server.url
        redis_pids.append(server.process.pid)

    policies = {f"t{number}": {"canaries": "plant", "limits": LIMITS} for number in range(tenants)}
    if managed:
        policies = {}
    deployment = Deployment(folder, upstream_url, tenants=policies, settings=settings, without=("hold", "probes"))
    if managed:
        import_tenants(deployment, tenants)
    if first_tenants_url:
        account = {"api_key": {"file": "../upstream.key"}, "urls": first_tenants_url}
        deployment.write_policy("t0", credentials={"pool": account})

    running = _start(stack, folder, [*CACHEWALL, "serve", "-c", deployment.path], port, "/readyz")
    return running._replace(headers={"authorization": f"Bearer {key_of('t%d')}"}, pids=running.pids + redis_pids)


def start_router(stack: ExitStack, folder: Path, upstream_url: str) -> RunningServer:
    """Start vLLM's router, which is written in Rust. It uses every core, and checks no credential."""
    port = free_port()
    command = [PEERS_FOLDER / "vllm-router/bin/vllm-router", "--host", "127.0.0.1", "--port", port]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port(), "--log-level", "error"]
    command += ["--policy", "round_robin", "--worker-urls", upstream_url.removesuffix("/v1")]
    return _start(stack, folder, command, port, "/health")


def start_portkey(stack: ExitStack, folder: Path, upstream_url: str) -> RunningServer:
    """Start Portkey's gateway, which learns its upstream from each request's headers."""
    script = PEERS_FOLDER / "node_modules/@portkey-ai/gateway/build/start-server.js"
    port = free_port()
    running = _start(stack, folder, ["node", script, f"--port={port}", "--headless"], port, "/")
    headers = {"authorization": "Bearer key", "x-portkey-provider": "openai", "x-portkey-custom-host": upstream_url}
    return running._replace(headers=headers)


def start_litellm(stack: ExitStack, folder: Path, upstream_url: str) -> RunningServer:
    """Start LiteLLM's proxy, with one model and a master key."""
    key = "sk-" + "benchmark" * 4
    upstream = {"model": "openai/served", "api_base": upstream_url, "api_key": "key"}
    settings = {
        "model_list": [{"model_name": "chat", "litellm_params": upstream}],
        "general_settings": {"master_key": key},
    }
    config = folder / "litellm.yaml"
    config.write_text(json.dumps(settings))

    port = free_port()
    command = [PEERS_FOLDER / "litellm/bin/litellm", "--config", config, "--host", "127.0.0.1", "--port", port]
    command += ["--keepalive_timeout", 600]  # At half load a connection can be idle past the default, and is closed.
    offline = {f"LITELLM_LOCAL_{name}": "True" for name in _LITELLM_DOWNLOADS}
    running = _start(stack, folder, command, port, "/health/liveliness", offline)
    return running._replace(headers={"authorization": f"Bearer {key}"})


def _echo(event: str) -> str:
    """Return the nginx directives that send one server-sent event."""
    return f"echo '{event}\\n'; echo_flush;"


def _echo_event(data: str) -> str:
    return _echo(f"data: {data}")


def _start_nginx(stack: ExitStack, folder: Path, name: str, locations: str, upstreams: str = "") -> RunningServer:
    port = free_port()
    modules = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    temp_paths = " ".join(f"{module}_temp_path {folder};" for module in modules)
    config = folder / f"{name}.conf"
    config.write_text(f"""
        load_module /usr/lib/nginx/modules/ngx_http_echo_module.so;
        daemon off; master_process off; user root root; pid {folder}/{name}.pid; error_log stderr;
        events {{ worker_connections 16384; }}
        http {{
            access_log off; {temp_paths} keepalive_requests 1000000;
            client_max_body_size 40m; client_body_buffer_size 1m;
            {upstreams}
            server {{ listen 127.0.0.1:{port} backlog=8192; {locations} }}
        }}""")
    command = [program("nginx", _INSTALL_NGINX), "-e", "stderr", "-c", config]
    return _start(stack, folder, command, port, "/health")


def _start(
    stack: ExitStack, folder: Path, command: list, port: int, health_path: str, env: dict | None = None
) -> RunningServer:
    """Run a server and wait until it answers. If it dies instead, exit with the end of its log."""
    url = f"http://127.0.0.1:{port}"
    log = folder / f"{port}.log"
    started = time.perf_counter()
    child = stack.enter_context(process(command, log, env=os.environ | (env or {})))
    eventually(lambda: child.poll() is not None or status_of(url + health_path) in (200, 404), timeout=180)
    if child.poll() is not None:
        sys.exit(log.read_text()[-3000:])
    return RunningServer(url, headers={}, pids=[child.pid], ready_seconds=time.perf_counter() - started)
