"""A stand-in for vLLM or SGLang with a prefix cache, and switches for the faults that real ones have had.

A word is a token. It repeats what follows the last "Repeat:", and takes time in proportion to what it must prefill.
"""

import asyncio
import json
import re

from aiohttp import web

from tests.support.provider import message_events, pieces, response_events
from tests.support.standin import PROBE_HEADER, StandIn, chunk, completion, frame, open_stream

BLOCK = 8
TEMPLATE = ["<template>"] * 12


def texts_in(value):
    if isinstance(value, dict):
        return [
            text
            for key, item in value.items()
            if key not in ("role", "type", "cache_control")
            for text in texts_in(item)
        ]
    if isinstance(value, list):
        return [text for item in value for text in texts_in(item)]
    return [value] if isinstance(value, str) else []


def prompt_of(body):
    """Tools come first, and the schema is not rendered."""
    return " ".join(
        texts_in([body.get(key) for key in ("tools", "system", "instructions", "messages", "input", "prompt")])
    )


def tokens_of(body):
    return TEMPLATE * ("prompt" not in body) + prompt_of(body).split()


class Engine(StandIn):
    def __init__(self, advertised=4096, pool=None, *, shows_pool=True, version="0.35.0", port=0, **server_info):
        super().__init__(self._generate, port=port, probe_handler=lambda *args: self.handler(*args))
        self.pool = pool or advertised
        self.overflows = self.pool < advertised  # A prompt beyond the pool gets text of the request before.
        self.ignores_salt_on = ()  # the ends of paths
        self.reports_cache = True
        self.mixes = False  # It answers with the request before.
        self.truncates = False
        self.base_s, self.token_s, self.gap_s = 0, 0, 0
        self.lengths, self.hits = [], []
        self._blocks, self._before = set(), ""
        self.pages["/v1/models"] = {"data": [{"id": "served", "max_model_len": advertised}]}
        self.pages["/version"] = {"version": version}
        if shows_pool:
            self.pages["/metrics"] = (
                f'vllm:cache_config_info{{block_size="16",engine="0",kv_cache_size_tokens="{self.pool}"}} 1\n'
            )
            sizes = {"max_total_num_tokens": self.pool, "max_req_input_len": min(advertised, self.pool) - 6}
            self.pages["/server_info"] = {**sizes, "version": version, "api_key": "the-engines-key", **server_info}
        self.side_routes = dict.fromkeys(["/tokenize", "/v1/tokenize", "/v1/messages/count_tokens"], self._count)
        self.side_routes["/v1/responses/input_tokens"] = self._no_route
        self.counted = 0

    async def _count(self, body):
        self.counted += 1
        count = len(tokens_of(body))
        return web.json_response({"count": count, "input_tokens": count, "tokens": [0] * count})

    async def _no_route(self, body):
        return web.Response(status=404)

    def _cached(self, tokens, salt):
        chain, cached = salt, 0
        for at in range(BLOCK, min(len(tokens), 2**15), BLOCK):
            chain = hash((chain, *tokens[at - BLOCK : at]))
            cached += BLOCK * (chain in self._blocks)
            self._blocks.add(chain)
        return cached

    def prefill_seconds(self, tokens, cached):
        return self.base_s + self.token_s * (tokens - cached)

    async def _generate(self, request, body):
        tokens, prompt = tokens_of(body), prompt_of(body)
        cached = self._cached(tokens, None if request.path.endswith(self.ignores_salt_on) else body.get("cache_salt"))
        if PROBE_HEADER not in request.headers:
            self.lengths.append(len(tokens))
            self.hits.append(cached)
        text = " ".join(re.sub(r"\(.*\)", "", prompt.rpartition("Repeat:")[2], flags=re.DOTALL).split()[:12])
        length, too_long = len(tokens), len(tokens) > self.pool and (self.overflows or self.truncates)
        if too_long and self.truncates:
            length, text = self.pool // 2, "I cannot tell."
        elif too_long or self.mixes:
            text = f"Sure. {self._before[:40]} {self._before[-40:]}"
        self._before = prompt
        wait_s = self.base_s if too_long else self.prefill_seconds(len(tokens), cached)
        whole, events = self._reply(request.path, text, length, cached * self.reports_cache)
        if not body.get("stream"):
            await asyncio.sleep(wait_s + self.gap_s * len(events))
            return web.json_response(whole)
        response = await open_stream(request, events[0])
        await asyncio.sleep(wait_s)
        for event in events[1:]:
            await response.write(frame(event))
            await asyncio.sleep(self.gap_s)
        return response

    def _reply(self, path, text, length, cached):
        if path.endswith("/messages"):
            usage = {"input_tokens": length - cached, "cache_read_input_tokens": cached, "output_tokens": 1}
            whole = {
                "type": "message",
                "content": [{"type": "text", "text": text}],
                "stop_reason": "end_turn",
                "usage": usage,
            }
            return whole, message_events(whole)
        if path.endswith(("/responses", "/compact")):
            usage = {"input_tokens": length, "input_tokens_details": {"cached_tokens": cached}, "output_tokens": 1}
            message = {
                "id": "msg_1",
                "type": "message",
                "role": "assistant",
                "content": [{"type": "output_text", "text": text}],
            }
            whole = {"id": "resp_1", "status": "completed", "output": [message], "usage": usage}
            return whole, response_events(whole)
        usage = {"prompt_tokens": length, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": cached}}
        if path.endswith("/embeddings"):
            return {"data": [{"embedding": [0.5]}], "usage": usage}, []
        events = [chunk(""), *map(chunk, pieces(text)), chunk(finish="stop"), {"choices": [], "usage": usage}, "[DONE]"]
        if path.endswith("/chat/completions"):
            return completion(text, usage=usage), events
        events = [
            json.loads(re.sub(r'"delta": \{"content": (".*?")\}', r'"text": \1', json.dumps(event))) for event in events
        ]
        return {"choices": [{"text": text, "finish_reason": "stop"}], "usage": usage}, events


def words(count, first="word"):
    return " ".join([first, *["word"] * (count - 1)])
