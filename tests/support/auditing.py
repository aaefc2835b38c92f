"""Endpoints to audit, and an audit in this process."""

import asyncio
from dataclasses import replace

import uvloop
from aiohttp import web

from cachewall.audit.plan import Plan, Target
from cachewall.audit.run import prepare_audit
from tests.support.engine import Engine, tokens_of

QUICK = Plan(n=30, workers=6, trials=8, samples=20, alpha=1e-6, prompt_tokens=100)
KEYS = ("first-key-8c1f0a", "other-key-77b2e9")


class Hosted(Engine):
    """A healthy endpoint: a cache for each key, and a refusal past its limit. `shares` puts all keys on one cache."""

    shares = False

    def __init__(self, *sizes):
        super().__init__(*sizes or [1024])
        self.advertised = self.pages["/v1/models"]["data"][0]["max_model_len"]
        self.base_s = 0.001
        self.token_s = 1e-4

    async def _generate(self, request, body):
        if self.refuses(body):
            return self.too_long()
        salt = None if self.shares else _key_in(request.headers)
        return await super()._generate(request, body | {"cache_salt": salt})

    def refuses(self, body):
        return len(tokens_of(body)) > self.advertised

    def too_long(self):
        return web.json_response({"error": {"message": "Beyond the maximum context length."}}, status=400)


def _key_in(headers):
    return headers.get("authorization") or headers.get("api-key") or headers.get("x-api-key")


def audit(check, url, keys=KEYS, model="served", api="openai", budget=None, **sizes):
    """Run a small audit with a tenant for each key, and return what `--json` would print."""
    api_version = "2024-10-21" if api == "azure" else None
    targets = [Target(api, url, model, key, api_version) for key in keys]

    async def run_audit():
        async with prepare_audit(check, targets, replace(QUICK, **sizes), budget) as run:
            return await run.audit(asyncio.Event())

    return uvloop.run(run_audit()).as_json()
