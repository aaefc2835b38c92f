"""A folder of configuration as an operator would write it, and a gateway running on it."""

from contextlib import asynccontextmanager, contextmanager

import httpx
import openai
import yaml

from cachewall.auth.keys import hash_key
from cachewall.config.load import load_config
from cachewall.proxy.service import gateway_server
from cachewall_wire.server import listen, url_of
from tests.support.servers import on_thread, serving

SECRET = "a-secret-for-tests-0123456789abcdef"
UPSTREAM_KEY = "upstream-key-9f8e7d6c5b4a"
HELLO = [{"role": "user", "content": "Hello"}]


def key_of(tenant):
    return f"cw_key-of-{tenant}"


class Deployment:
    def __init__(self, folder, url, *, kind="vllm", model="served", tenants=None, upstream=None, settings=None):
        self.folder = folder
        self.path = folder / "cachewall.yaml"
        (folder / "policies").mkdir(parents=True, exist_ok=True)
        (folder / "secret").write_text(SECRET)
        (folder / "upstream.key").write_text(UPSTREAM_KEY + "\n")
        self.settings = {
            "secret": {"file": "secret"},
            "upstreams": {"pool": {"kind": kind, "urls": url, "api_key": {"file": "upstream.key"}, **(upstream or {})}},
            "models": {"chat": {"upstream": "pool", "name": model}},
            **(settings or {}),
        }
        self.write_settings()
        for tenant, policy in ({"a": {}, "b": {}} if tenants is None else tenants).items():
            self.write_policy(tenant, **policy)

    def write_settings(self, **changes):
        self.settings |= changes
        self.path.write_text(yaml.safe_dump(self.settings, sort_keys=False))

    def write_policy(self, tenant, **settings):
        policy = {"tenant": tenant, "api_keys": [hash_key(key_of(tenant))], **settings}
        (self.folder / "policies" / f"{tenant}.yaml").write_text(yaml.safe_dump(policy, sort_keys=False))

    @contextmanager
    def running(self):
        listener = listen("127.0.0.1", 0)

        @asynccontextmanager
        async def gateway():
            async with gateway_server(load_config(self.path), listener) as server, serving(server, listener):
                yield

        with on_thread(gateway()), Caller(url_of(listener), self) as caller:
            yield caller


class Caller:
    """The tenants' side of a running gateway."""

    def __init__(self, url, deployment):
        self.url = url
        self.deployment = deployment
        self.http = httpx.Client(base_url=url, timeout=120, verify=False)
        self._sdks = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for client in (self.http, *self._sdks.values()):
            client.close()

    def sdk(self, tenant):
        if tenant not in self._sdks:
            self._sdks[tenant] = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key_of(tenant), max_retries=0)
        return self._sdks[tenant]

    def auth(self, tenant):
        return {"authorization": f"Bearer {key_of(tenant)}"}

    def post(self, path, tenant="a", headers=None, **options):
        return self.http.post(path, headers=self.auth(tenant) | (headers or {}), **options)

    def chat(self, tenant="a", headers=None, **body):
        return self.post("/v1/chat/completions", tenant, headers, json={"model": "chat", "messages": HELLO, **body})

    def stream(self, tenant="a", **body):
        body = {"model": "chat", "messages": HELLO, "stream": True, **body}
        return self.http.stream("POST", "/v1/chat/completions", headers=self.auth(tenant), json=body)
