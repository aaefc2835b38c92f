"""Calling the admin API and the commands for managed tenants, as an operator would."""

import json

from tests.support.deployment import ADMIN, ADMIN_TOKEN, HELLO
from tests.support.in_process import cachewall_in_process

PRICED = {"chat": {"upstream": "pool", "name": "served", "prices": {"input": 10, "output": 100, "cache_read": 1}}}
WITH_API = {"admin": ADMIN, "models": PRICED}


def api(gateway, method, path, body=None, headers=None, **options):
    headers = {"authorization": f"Bearer {ADMIN_TOKEN}", **(headers or {})}
    return gateway.http.request(method, f"{gateway.admin_url}/api{path}", json=body, headers=headers, **options)


def sign_up(gateway, tenant, key_name="first", **policy):
    """Add a tenant, and return a key of its own."""
    added = api(gateway, "PUT", f"/tenants/{tenant}", policy)
    assert added.status_code == 201, added.text
    return add_key(gateway, tenant, key_name)


def add_key(gateway, tenant, name, **more):
    reply = api(gateway, "POST", f"/tenants/{tenant}/keys", {"name": name, **more})
    assert reply.status_code == 201, reply.text
    return reply.json()["key"]


def call(gateway, key, headers=None, path="/v1/chat/completions", **body):
    """Send a chat on a new connection, which any worker may take."""
    headers = {"authorization": f"Bearer {key}", "connection": "close", **(headers or {})}
    return gateway.http.post(path, headers=headers, json={"model": "chat", "messages": HELLO, **body})


def command(deployment, *args, status=0):
    """Run a command in this process. Returns its JSON, or else all that it printed."""
    done = cachewall_in_process(*args, "-c", deployment.path)
    assert done.returncode == status, done.stdout + done.stderr
    return json.loads(done.stdout) if "--json" in args else done.stdout + done.stderr
