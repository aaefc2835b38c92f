"""What is run both on a release, to record the result, and on today's code, to compare with it.

`cachewall` and `tests.support` come from whichever checkout is on the path, so this uses little of either.
"""

import dataclasses
import re
import time
from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path

import jwt
from cryptography.hazmat.primitives.asymmetric import ec

from cachewall.config.load import load_config
from tests.support.deployment import Deployment
from tests.support.standin import StandIn

SECRET = "fake-gateway-secret-for-tests-only"
ISSUER = "https://id.example.invalid"
CANARY = re.compile(r"zqx[0-9a-z]{21}")


def plain_data(value, folder=None):
    """Turn dataclasses and named tuples into JSON's types. A path is written from `folder`."""
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif hasattr(value, "_asdict"):
        value = value._asdict()

    if isinstance(value, Mapping):
        return {key: plain_data(item, folder) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [plain_data(item, folder) for item in value]
    if isinstance(value, Path):
        return value.relative_to(folder).as_posix()
    if isinstance(value, Decimal):
        return str(value)
    return value


def understood_config(folder):
    """Load a configuration, and return its settings and policies as plain data."""
    config = load_config(folder / "cachewall.yaml")
    return plain_data({"settings": config.settings, "policies": config.policies}, folder)


def usage_by_tenant(deployment):
    """Return the ledger's counts for the one model, as plain data."""
    return {tenant: plain_data(counts) for (tenant, _), counts in sorted(deployment.usage().items())}


def deployment_with_fixed_secret(folder, url, *, kind, tenants, settings=None, rotated=False):
    """Write a configuration with one replica, `one`. If `rotated`, `SECRET` is only a previous secret."""
    settings = dict(settings or {})
    if rotated:
        settings["previous_secrets"] = [{"file": "previous.secret"}]
    # Spelled out, since each release's `Deployment` has defaults of its own.
    tenants = {name: {"timing": "off", "canaries": "scan", **policy} for name, policy in tenants.items()}
    replicas = [{"url": url, "name": "one"}]
    unprobed = {"probe_tokens_per_day": 0}
    deployment = Deployment(folder, replicas, kind=kind, tenants=tenants, upstream=unprobed, settings=settings)
    if rotated:
        (folder / "previous.secret").write_text(SECRET)
    else:
        (folder / "secret").write_text(SECRET)
    return deployment


def responses_deployment(folder, url, *, rotated=False):
    """Write a configuration with two tenants on the operator's OpenAI account, and one with a key of its own."""
    tenants = {"a": {}, "b": {}, "own-key": {"credentials": {"pool": {"api_key": {"file": "../own.key"}}}}}
    deployment = deployment_with_fixed_secret(folder, url, kind="openai", tenants=tenants, rotated=rotated)
    (folder / "own.key").write_text("fake-own-key-for-tests")
    return deployment


def derived_values(folder, kind):
    """Send a request in each kind of partition, and return what the upstream got that derives from the secret."""
    tenants = {
        "a": {"canaries": "plant"},
        "per-user": {"canaries": "plant", "cache": {"scope": "user"}},
        "member": {"canaries": "plant", "cache": {"scope": "group", "group": "partners"}},
    }
    with StandIn() as upstream:
        token = _publish_key_and_sign(upstream, {"tenant": "per-user", "sub": "ann"})
        issuer = {"issuer": ISSUER, "audience": "cachewall", "tenants": "*", "jwks_url": f"{upstream.root}/keys"}
        settings = {"issuers": [issuer]}
        deployment = deployment_with_fixed_secret(folder, upstream.url, kind=kind, tenants=tenants, settings=settings)
        requests = {
            "tenant": {"tenant": "a"},
            "tenant, with its own hints": {"tenant": "a", "prompt_cache_key": "mine", "user": "ann"},
            "user": {"tenant": "per-user", "user": "Zoë"},
            "user with a long name": {"tenant": "per-user", "user": "x" * 300},
            "subject of a token": {"headers": {"authorization": f"Bearer {token}"}},
            "group": {"tenant": "member"},
        }
        values = {}
        with deployment.running() as gateway:
            for name, request in requests.items():
                gateway.chat(**request).raise_for_status()
                values[name] = _derived_fields(upstream.seen[-1])
    return values


def _publish_key_and_sign(server, claims):
    key = ec.generate_private_key(ec.SECP256R1())
    server.pages["/keys"] = {"keys": [jwt.get_algorithm_by_name("ES256").to_jwk(key.public_key(), as_dict=True)]}
    return jwt.encode({"iss": ISSUER, "aud": "cachewall", "exp": time.time() + 600, **claims}, key, "ES256")


def _derived_fields(seen):
    values = {"canary": CANARY.search(seen.raw.decode())[0]}
    for field in ("cache_salt", "cache_owner", "prompt_cache_key", "user"):
        if field in seen.body:
            values[field] = seen.body[field]
    return values
