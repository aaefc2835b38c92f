"""Has a release write its folder of fixtures. README.md says how to run this against a checkout."""

import dataclasses
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from typing import get_args, get_origin, get_type_hints

import every_key
import scenarios
import yaml

import cachewall
from cachewall.config.policy import Policy
from cachewall.config.settings import Settings
from tests.support.deployment import Deployment
from tests.support.engine import Engine
from tests.support.provider import Provider
from tests.support.redis import RedisServer
from tests.support.servers import eventually
from tests.support.standin import StandIn

INIT_SECRETS = {
    "gateway.secret": "fake-gateway-secret-for-tests-only",
    "backend.secret": "fake-backend-secret-for-tests-only",
    "admin.token": "fake-admin-token-for-tests",
    "acme.key": "cw_fake-key-of-acme",
    "globex.key": "cw_fake-key-of-globex",
}
# Spelled out, since each release's `Deployment` has defaults of its own.
UNHELD_TENANTS = {name: {"timing": "off", "canaries": "scan"} for name in ("a", "b")}


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def write_json(path, value):
    write_file(path, json.dumps(value, indent=2) + "\n")


def write_configs(target, scratch):
    """Write both configurations, and what the release understands from them."""
    init = target / "config/init"
    for name, secret in INIT_SECRETS.items():  # `init` keeps the secrets that it finds.
        write_file(init / "secrets" / name, secret + "\n")
    subprocess.run([sys.executable, "-m", "cachewall", "init", init], check=True, cwd=scratch)
    (init / "secrets/.gitignore").unlink()

    unused_keys = keys_of(Settings) - keys_used(Settings, yaml.safe_load(every_key.SETTINGS))
    unused_keys |= keys_of(Policy) - keys_used(Policy, yaml.safe_load(every_key.FULL_POLICY))
    if unused_keys:
        shutil.rmtree(target / "config")
        raise SystemExit(f"every_key.py does not use: {', '.join(sorted(unused_keys))}")
    for name, text in every_key.FILES.items():
        write_file(target / "config/every-key" / name, text)

    os.environ.update(every_key.ENVIRONMENT)
    for name in ("init", "every-key"):
        write_json(target / f"config/{name}.json", scenarios.understood_config(target / "config" / name))


def sections_in(hint):
    """Yield the dataclasses in a type hint that are written as mappings of their fields."""
    if dataclasses.is_dataclass(hint) and hint.__name__ not in ("Secret", "RedisUrl"):
        yield hint
    for argument in get_args(hint):
        yield from sections_in(argument)


def keys_of(section):
    """Return every key of a section and of those inside it, as `Class.field`."""
    hints = get_type_hints(section)
    keys = set()
    for field in dataclasses.fields(section):
        keys.add(f"{section.__name__}.{field.name}")
        for inner in sections_in(hints[field.name]):
            keys |= keys_of(inner)
    return keys


def keys_used(section, written):
    """Return the keys that YAML for a section, or for a list of them, uses, as `Class.field`."""
    keys = set()
    if isinstance(written, list):
        for item in written:
            keys |= keys_used(section, item)
    elif isinstance(written, dict):
        hints = get_type_hints(section)
        for key, value in written.items():
            keys.add(f"{section.__name__}.{key}")
            if getattr(get_origin(hints[key]), "__name__", "") == "Mapping":
                value = list(value.values())
            for inner in sections_in(hints[key]):
                keys |= keys_used(inner, value)
    return keys


def write_stores(target, scratch):
    """Fill an SQLite store and a Redis with the history that test_stores.py describes."""
    (target / "stores").mkdir()
    fill_store(scratch / "sqlite", "state")
    with closing(sqlite3.connect(scratch / "sqlite/state/cachewall.sqlite3")) as db:
        db.execute("VACUUM INTO ?", [str(target / "stores/store.sqlite")])
    with RedisServer(scratch) as redis:
        fill_store(scratch / "redis", redis.url)
        redis.call("SAVE")
    shutil.copy(scratch / "dump.rdb", target / "stores")


def fill_store(folder, state):
    with Engine(16384, pool=4096, shows_pool=False) as faulty, Engine() as sound:
        faulty.ignores_salt_on = ("/messages",)
        urls = [{"url": faulty.url, "name": "one"}, {"url": sound.url, "name": "two"}]
        probed = {"probe_tokens_per_day": 10**8}
        deployment = Deployment(folder, urls, tenants=UNHELD_TENANTS, upstream=probed, settings={"state": state})
        deployment.command("quarantine", "pool/two")
        deployment.command("probe", "--intrusive", status=1)
        with deployment.running() as gateway:
            for tenant in ("a", "a", "b"):
                gateway.chat(tenant).raise_for_status()


def write_spool(target, scratch):
    """Stop a gateway while its Redis is down. Record what the next one makes of its spool file."""
    prices = {"input": 1, "cache_read": 0.1, "output": 4}
    models = {"chat": {"upstream": "pool", "name": "served", "prices": prices}}
    unprobed = {"probe_tokens_per_day": 0}
    with StandIn() as upstream, RedisServer(scratch) as redis:
        settings = {"state": redis.url, "models": models}
        deployment = Deployment(
            scratch / "gateway", upstream.url, tenants=UNHELD_TENANTS, upstream=unprobed, settings=settings
        )
        with deployment.running() as gateway:
            redis.kill()
            replies = [gateway.chat("a"), gateway.chat("a", stream=True), gateway.chat("b")]
            upstream.replies({"error": {"message": "A scripted failure."}}, 400)
            replies.append(gateway.chat("b"))
        shutil.copytree(deployment.folder / "state/spool", target / "spool")

        redis.start()
        with deployment.running():
            usage = eventually(lambda: scenarios.usage_by_tenant(deployment))
    request_ids = [reply.headers["x-request-id"] for reply in replies]
    write_json(target / "spool.json", {"usage": usage, "request_ids": request_ids})


def write_derived_values(target, scratch):
    """Record what a kind with salts and owner tags gets, and what one with routing hints gets."""
    values = {kind: scenarios.derived_values(scratch / kind, kind) for kind in ("cachewall", "openai")}
    write_json(target / "derived.json", values)


def write_sealed_ids(target, scratch):
    """Have a tenant on the operator's account and one on its own each store a response."""
    responses = {}
    with Provider() as provider, scenarios.responses_deployment(scratch, provider.url).running() as gateway:
        for tenant in ("a", "own-key"):
            reply = gateway.post("/v1/responses", tenant, json={"model": "chat", "input": "Hello"})
            reply.raise_for_status()
            stored, stored_input = list(provider.stored.values())[-1]
            responses[tenant] = {"sealed": reply.json(), "stored": stored, "stored_input": stored_input}
    write_json(target / "sealed-ids.json", responses)


WRITERS = {
    "config": write_configs,
    "stores": write_stores,
    "spool": write_spool,
    "derived.json": write_derived_values,
    "sealed-ids.json": write_sealed_ids,
}


def main():
    checkout = Path(cachewall.__file__).parent
    commit = subprocess.check_output(["git", "rev-parse", "--short=7", "HEAD"], cwd=checkout, text=True).strip()
    target = Path(__file__).resolve().parent / commit
    target.mkdir(exist_ok=True)
    for part, write in WRITERS.items():
        if not (target / part).exists():
            with tempfile.TemporaryDirectory() as scratch:
                write(target, Path(scratch))
            print(f"wrote {target / part}")


if __name__ == "__main__":
    main()
