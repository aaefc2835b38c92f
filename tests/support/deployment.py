"""A folder of configuration as an operator would write it, and a gateway running on it."""

import asyncio
import itertools
import json
import os
import socket
import sys
from contextlib import aclosing, asynccontextmanager, contextmanager

import anthropic
import httpx
import openai
import yaml

from cachewall.admin.tenants import model_reports
from cachewall.config.load import load_config, load_settings
from cachewall.probes.budget import daily_tokens
from cachewall.probes.prober import Prober
from cachewall.service.process import Listeners, gateway_service
from cachewall.state.records import Counts
from cachewall.state.state import open_store
from cachewall.tenants.keys import hash_key
from cachewall_wire.server import listen, url_of
from tests.support.in_process import cachewall_in_process
from tests.support.servers import CACHEWALL, cachewall, eventually, on_thread, process, status_of

SECRET = "a-secret-for-tests-0123456789abcdef"
UPSTREAM_KEY = "upstream-key-9f8e7d6c5b4a"
ADMIN = {"listen": "127.0.0.1:0", "token": {"file": "admin.token"}}
ADMIN_TOKEN = "admin-token-5d41402abc4b"
HELLO = [{"role": "user", "content": "Hello"}]
WALLS = ("hold", "planting", "probes")  # those that a test may turn off
_QUIET_COMMANDS = ("incidents", "acknowledge", "resolve", "served")  # These set up no logging.
QUICK_DEADLINES = {"tokens": 10**6, "seconds": 0.01}


def key_of(tenant):
    return f"cw_key-of-{tenant}"


class Deployment:
    def __init__(
        self,
        folder,
        url,
        *,
        kind="vllm",
        model="served",
        tenants=None,
        upstream=None,
        settings=None,
        without=(),
        quick_hold=False,
    ):
        """Write the product's default settings, less the `WALLS` named in `without`.

        With `quick_hold`, each model has a deadline of 10 ms in place of a calibrated one.
        """
        assert set(without) <= set(WALLS)
        self.folder = folder
        self._runs = itertools.count()
        self.path = folder / "cachewall.yaml"
        (folder / "policies").mkdir(parents=True, exist_ok=True)
        (folder / "admin.token").write_text(ADMIN_TOKEN)
        (folder / "secret").write_text(SECRET)
        (folder / "upstream.key").write_text(UPSTREAM_KEY + "\n")
        self.settings = {
            "listen": "127.0.0.1:0",
            "secret": {"file": "secret"},
            "upstreams": {"pool": {"kind": kind, "urls": url, "api_key": {"file": "upstream.key"}, **(upstream or {})}},
            "models": {"chat": {"upstream": "pool", "name": model}},
            **(settings or {}),
        }
        self._policy_defaults = {}
        if "hold" in without:
            self._policy_defaults["timing"] = "off"
        if "planting" in without:
            self._policy_defaults["canaries"] = "scan"
        for entry in self.settings["upstreams"].values():
            entry.setdefault("probe_tokens_per_day", 0 if "probes" in without else None)
        if quick_hold:
            models = self.settings["models"]
            self.settings["models"] = {name: {"deadlines": QUICK_DEADLINES, **entry} for name, entry in models.items()}
        self.write_settings()
        for tenant, policy in ({"a": {}, "b": {}} if tenants is None else tenants).items():
            self.write_policy(tenant, **policy)

    def write_settings(self, **changes):
        self.settings |= changes
        self.path.write_text(yaml.safe_dump(self.settings, sort_keys=False))

    def write_policy(self, tenant, **settings):
        policy = {"tenant": tenant, "api_keys": [hash_key(key_of(tenant))], **self._policy_defaults, **settings}
        (self.folder / "policies" / f"{tenant}.yaml").write_text(yaml.safe_dump(policy, sort_keys=False))

    @contextmanager
    def running(self):
        """On a thread of this process."""
        admin = listen("127.0.0.1", 0) if "admin" in self.settings else None
        listeners = Listeners(listen("127.0.0.1", 0), admin)

        @asynccontextmanager
        async def gateway():
            async with (
                gateway_service(load_config(self.path), listeners) as service,
                service.server.serving([listeners.tenants]),
            ):
                yield service, asyncio.get_running_loop()

        with on_thread(gateway()) as (service, loop), Caller(url_of(listeners.tenants), self) as caller:
            caller.gateway, caller.admin_url = service.gateway, admin and url_of(admin)
            caller.run = lambda coroutine: asyncio.run_coroutine_threadsafe(coroutine, loop).result(240)
            yield caller

    @contextmanager
    def serving(self, *flags, env=None, ready=True, altered=None):
        """As `cachewall serve`."""
        log = self.folder / f"serve-{next(self._runs)}.log"
        command = [sys.executable, "-m", "tests.stress.altered", altered] if altered else CACHEWALL
        with process([*command, "serve", "-c", self.path, *flags], log, env=os.environ | (env or {})) as child:
            line = eventually(lambda: [line for line in log.read_text().splitlines() if '"listening"' in line])[0]
            with Caller(json.loads(line)["url"], self) as caller:
                caller.process, caller.log, caller.admin_url = child, log, json.loads(line).get("admin_url")
                eventually(lambda: status_of(caller.url + ("/readyz" if ready else "/healthz")) == 200)
                yield caller

    def command(self, *args, status=0):
        run = cachewall_in_process if args[0] in _QUIET_COMMANDS else cachewall
        done = run(*args, "-c", self.path)
        assert done.returncode == status, done.stdout + done.stderr
        return json.loads(done.stdout) if "--json" in args else done.stdout + done.stderr

    def usage(self):
        """The ledger, summed over days, by tenant and model."""

        async def read():
            async with aclosing(open_store(load_settings(self.path))) as store:
                await store.connect()
                return await store.usage("2000-01-01", "2999-01-01")

        sums = {}
        for (_, *key), counts in asyncio.run(read()).items():
            sums[*key] = counts.plus(sums.get(tuple(key), Counts()))
        return sums

    def counts(self, requests, tenant="a", model="chat"):
        """One row of the ledger, once it has that many requests."""
        eventually(lambda: self.usage().get((tenant, model), Counts()).requests >= requests)
        return self.usage()[tenant, model]


class Caller:
    """The tenants' side of a running gateway."""

    def __init__(self, url, deployment):
        self.url = url
        self.deployment = deployment
        self.http = httpx.Client(base_url=url, timeout=120, verify=False, limits=httpx.Limits())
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

    def anthropic(self, tenant):
        client = anthropic.Anthropic(base_url=self.url, api_key=key_of(tenant), max_retries=0)
        return self._sdks.setdefault(("anthropic", tenant), client)

    def admin(self, path):
        return self.http.get(self.admin_url + path, headers={"authorization": f"Bearer {ADMIN_TOKEN}"})

    def status(self, tenant="a", model="chat"):
        """What the console shows of a tenant on a model."""

        async def read():
            return model_reports(self.gateway, self.gateway.snapshot.config.policies[tenant])[model]

        return self.run(read())

    def wait_for_proofs(self, timeout=60):
        """Until the probes have tried all that is due, whatever they found."""

        async def is_due():
            prober = Prober(self.gateway)
            settings = self.gateway.snapshot.settings
            return any(prober.due(route) and daily_tokens(settings, route.upstream_name) for route in prober.routes())

        eventually(lambda: not self.run(is_due()), timeout)

    def auth(self, tenant):
        return {"authorization": f"Bearer {key_of(tenant)}"}

    def post(self, path, tenant="a", headers=None, **options):
        return self.http.post(path, headers=self.auth(tenant) | (headers or {}), **options)

    def chat(self, tenant="a", headers=None, **body):
        return self.post("/v1/chat/completions", tenant, headers, json={"model": "chat", "messages": HELLO, **body})

    def stream(self, tenant="a", **body):
        body = {"model": "chat", "messages": HELLO, "stream": True, **body}
        return self.http.stream("POST", "/v1/chat/completions", headers=self.auth(tenant), json=body)

    @contextmanager
    def abandoned(self, tenant="a", **body):
        """A request whose client hangs up at the end of the block, having read nothing."""
        data, url = json.dumps({"model": "chat", "messages": HELLO, **body}), httpx.URL(self.url)
        head = f"POST /v1/chat/completions HTTP/1.1\r\nx-api-key: {key_of(tenant)}\r\ncontent-length: {len(data)}"
        with socket.create_connection((url.host, url.port)) as connection:
            connection.sendall(f"{head}\r\n\r\n{data}".encode())
            yield
