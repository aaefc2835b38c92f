"""nginx as the upstream, and the gateways that are compared in front of it. Each has one worker."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.support.deployment import ADMIN, Deployment, key_of
from tests.support.redis import RedisServer
from tests.support.servers import CACHEWALL, eventually, free_port, process, program, status_of
from tests.support.standin import USAGE, chunk, completion

PEERS = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "cachewall-peers"
CHUNKS = 200
LIMITS = {"requests_per_minute": 10**9, "tokens_per_minute": 10**13, "concurrency": 10_000}

_HOW = "apt install nginx-light libnginx-mod-http-echo wrk"
_LITELLM_OFFLINE = "MODEL_COST_MAP ANTHROPIC_BETA_HEADERS AUTOROUTER_PRESETS BLOG_POSTS POLICY_TEMPLATES"
_PORTKEY = {
    "dependencies": {"@portkey-ai/gateway": "1.15.2"},
    "overrides": {"hono": "4.9.7", "@hono/node-server": "1.13.5"},  # It cannot stream with later ones.
}


class Running(NamedTuple):
    url: str
    headers: dict[str, str]
    pids: list[int]
    ready_seconds: float

    def cpu_seconds(self) -> float:
        return sum(sum(one.cpu_times()[:2]) for one in self._processes())

    def megabytes(self) -> float:
        return sum(one.memory_info().rss for one in self._processes()) / 1e6

    def _processes(self) -> list[psutil.Process]:
        return [one for parent in map(psutil.Process, self.pids) for one in (parent, *parent.children(recursive=True))]


def install_peers() -> None:
    if not (PEERS / "litellm/bin/litellm").exists():
        subprocess.run([sys.executable, "-m", "venv", PEERS / "litellm"], check=True)
        subprocess.run([PEERS / "litellm/bin/pip", "install", "-q", "litellm[proxy]==1.108.22"], check=True)
    if not (PEERS / "node_modules/@portkey-ai/gateway").exists():
        (PEERS / "package.json").write_text(json.dumps(_PORTKEY))
        subprocess.run([program("npm", "install Node.js"), "install", "--ignore-scripts"], cwd=PEERS, check=True)


def upstream(stack: ExitStack, folder: Path) -> str:
    """`/whole` answers at once, `/stream` flushes each event by itself, and `/slow` sends one a second."""

    def echo(event) -> str:
        return f"echo 'data: {event if isinstance(event, str) else json.dumps(event)}\\n'; echo_flush;"

    head = {"object": "chat.completion.chunk", "model": "served"}
    words = [echo(chunk(word, **head)) for word in [" The", " lazy", " dog", " sleeps", "."] * (CHUNKS // 5)]
    end = "".join(map(echo, (chunk(finish="stop", **head), chunk(**head) | {"choices": [], "usage": USAGE}, "[DONE]")))
    whole = json.dumps(completion("The lazy dog sleeps. " * 10, object="chat.completion"))
    events = "default_type text/event-stream; echo_read_request_body;"
    locations = f"""
        location /whole/ {{ default_type application/json; echo_read_request_body; echo '{whole}'; }}
        location /stream/ {{ {events} {"".join(words)} {end} }}
        location /slow/ {{ {events} {"echo_sleep 1;".join(words[:60])} {end} }}
        location ~ /(tokenize|models|metrics|version)$ {{ return 404; }}
        location ~ /health$ {{ return 200; }}"""
    return _nginx(stack, folder, "upstream", locations).url


def nginx(stack: ExitStack, folder: Path, target: str) -> Running:
    address, _, path = target.removeprefix("http://").partition("/")
    plain = 'proxy_http_version 1.1; proxy_set_header Connection ""; proxy_buffering off;'
    pool = f"upstream pool {{ server {address}; keepalive 64; keepalive_requests 1000000; }}"
    return _nginx(stack, folder, "proxy", f"location /v1/ {{ {plain} proxy_pass http://pool/{path}/; }}", pool)


def cachewall(
    stack: ExitStack, folder: Path, target: str, *, tenants: int = 2, redis: bool = False, own_url: str = ""
) -> Running:
    """With a salt, a planted canary, the scan, the door, limits, the ledger, metrics and the log. Redis counts too."""
    store, port = stack.enter_context(RedisServer(folder)) if redis else None, free_port()
    policy = {"canaries": "plant", "limits": LIMITS}
    settings = {"listen": f"127.0.0.1:{port}", "admin": ADMIN, "state": store.url if store else "state"}
    settings["models"] = {
        "chat": {"upstream": "pool", "name": "served", "context_tokens": 10**8, "prices": {"input": 1}}
    }
    deployment = Deployment(folder, target, tenants={f"t{i}": policy for i in range(tenants)}, settings=settings)
    if own_url:  # for the first tenant
        deployment.write_policy("t0", credentials={"pool": {"api_key": {"file": "../upstream.key"}, "urls": own_url}})
    running = _started(stack, folder, [*CACHEWALL, "serve", "-c", deployment.path], port, "/readyz")
    headers = {"authorization": f"Bearer {key_of('t%d')}"}
    return running._replace(headers=headers, pids=running.pids + ([store.process.pid] if store else []))


def portkey(stack: ExitStack, folder: Path, target: str) -> Running:
    server, port = PEERS / "node_modules/@portkey-ai/gateway/build/start-server.js", free_port()
    running = _started(stack, folder, ["node", server, f"--port={port}", "--headless"], port, "/")
    return running._replace(
        headers={"authorization": "Bearer key", "x-portkey-provider": "openai", "x-portkey-custom-host": target}
    )


def litellm(stack: ExitStack, folder: Path, target: str) -> Running:
    model = {"model_name": "chat", "litellm_params": {"model": "openai/served", "api_base": target, "api_key": "key"}}
    key, port = "sk-" + "benchmark" * 4, free_port()
    (folder / "litellm.yaml").write_text(json.dumps({"model_list": [model], "general_settings": {"master_key": key}}))
    command = [
        PEERS / "litellm/bin/litellm",
        "--config",
        folder / "litellm.yaml",
        "--host",
        "127.0.0.1",
        "--port",
        port,
    ]
    offline = {f"LITELLM_LOCAL_{name}": "True" for name in _LITELLM_OFFLINE.split()}
    running = _started(stack, folder, command, port, "/health/liveliness", offline)
    return running._replace(headers={"authorization": f"Bearer {key}"})


def _nginx(stack: ExitStack, folder: Path, name: str, locations: str, before: str = "") -> Running:
    paths = " ".join(f"{kind}_temp_path {folder};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (folder / f"{name}.conf").write_text(f"""
        load_module /usr/lib/nginx/modules/ngx_http_echo_module.so;
        daemon off; master_process off; user root root; pid {folder}/{name}.pid; error_log stderr;
        events {{ worker_connections 16384; }}
        http {{ access_log off; {paths} keepalive_requests 1000000;
            client_max_body_size 40m; client_body_buffer_size 1m;
            {before} server {{ listen 127.0.0.1:{(port := free_port())} backlog=8192; {locations} }} }}""")
    return _started(
        stack, folder, [program("nginx", _HOW), "-e", "stderr", "-c", folder / f"{name}.conf"], port, "/health"
    )


def _started(stack: ExitStack, folder: Path, command: list, port: int, health: str, env: dict | None = None) -> Running:
    url, log, began = f"http://127.0.0.1:{port}", folder / f"{port}.log", time.perf_counter()
    child = stack.enter_context(process(command, log, env=os.environ | (env or {})))
    eventually(lambda: child.poll() is not None or status_of(url + health) in (200, 404), timeout=180)
    if child.poll() is not None:
        sys.exit(log.read_text()[-3000:])
    return Running(url, {}, [child.pid], time.perf_counter() - began)
