"""Endpoints to audit, and an audit in this process."""

import asyncio
from dataclasses import replace

import uvloop
from aiohttp import web

from cachewall.audit.plan import Plan, Target
from cachewall.audit.run import prepared
from tests.support.engine import Engine, tokens_of

QUICK = Plan(n=30, workers=6, trials=8, samples=20, alpha=1e-6, prompt_tokens=100)
KEYS = ("first-key-8c1f0a", "other-key-77b2e9")


class Hosted(Engine):
    """A healthy endpoint: a cache for each key, and a refusal past its limit. `shares` puts all keys on one cache."""

    shares = False

    def __init__(self, *sizes):
        super().__init__(*sizes or [1024])
        self.advertised = self.pages["/v1/models"]["data"][0]["max_model_len"]
        self.base_s, self.token_s = 0.001, 1e-4

    async def _generate(self, request, body):
        if self.refuses(body):
            return self.too_long()
        key = next(filter(None, map(request.headers.get, ("authorization", "api-key", "x-api-key"))), None)
        return await super()._generate(request, body | {"cache_salt": None if self.shares else key})

    def refuses(self, body):
        return len(tokens_of(body)) > self.advertised

    def too_long(self):
        return web.json_response({"error": {"message": "Beyond the maximum context length."}}, status=400)


def audit(check, url, keys=KEYS, model="served", api="openai", budget=None, **sizes):
    async def work():
        targets = [Target(api, url, model, key, "2024-10-21" if api == "azure" else None) for key in keys]
        async with prepared(check, targets, replace(QUICK, **sizes), budget) as ready:
            return await ready.audit(asyncio.Event())

    return uvloop.run(work()).as_json()
