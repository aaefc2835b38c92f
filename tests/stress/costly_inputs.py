"""Requests and replies that cost much for their size. At a scale of 10 each is near a limit of the default settings."""

import json
import random
from typing import NamedTuple

CHAT, EMBEDDINGS, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/embeddings", "/v1/responses", "/v1/messages"
MEGABYTE = 10**6


class Exchange(NamedTuple):
    tenant: str  # `strict` redacts, `unheld` has `timing: off`, and `hostile` has the defaults
    path: str
    body: bytes
    status: int = 200


def compact(value):
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


def filled(text, size):
    return text * (size // len(text.encode()))


def chat(text, **more):
    return compact({"model": "chat", "messages": [{"role": "user", "content": text}], **more})


def with_schema(schema):
    return chat("Hello", tools=[{"type": "function", "function": {"name": "f", "parameters": schema}}])


def random_digits(size):
    numbers = random.Random(0)
    return " ".join(str(numbers.randrange(1000, 10000)) for _ in range(size // 5))


def _many_turns(scale):
    turns = [{"role": "user", "content": [{"type": "text", "text": "a"}]}] * (8000 * scale)
    return compact({"model": "chat", "max_tokens": 1, "messages": turns})


def _long_echo(scale):
    return compact({"model": "chat", "input": "reply=response;", "instructions": filled("a ", 2 * MEGABYTE * scale)})


REQUESTS = {
    "prose": lambda scale: Exchange("hostile", CHAT, chat(filled("Some words, then more. ", 3 * MEGABYTE * scale))),
    "prose that lacks its last brace": lambda scale: Exchange(
        "hostile", CHAT, chat(filled("Some words, then more. ", 3 * MEGABYTE * scale))[:-1], 400
    ),
    "escapes and emoji": lambda scale: Exchange("hostile", CHAT, chat(filled("\n😀é", MEGABYTE * scale))),
    "card numbers": lambda scale: Exchange("strict", CHAT, chat(filled("4111 ", MEGABYTE * scale))),
    "random digit groups": lambda scale: Exchange("strict", CHAT, chat(random_digits(MEGABYTE * scale // 2))),
    "e-mail addresses": lambda scale: Exchange("strict", CHAT, chat(filled("a@b.cc ", MEGABYTE * scale // 2))),
    "an enum of short strings": lambda scale: Exchange(
        "strict", CHAT, with_schema({"enum": [f"v{number}" for number in range(100_000 * scale)]})
    ),
    "an object of many keys": lambda scale: Exchange(
        "hostile", CHAT, with_schema({f"k{number}": 0 for number in range(100_000 * scale)})
    ),
    "long integers": lambda scale: Exchange("hostile", CHAT, with_schema({"enum": [10**4000] * (200 * scale)})),
    "many turns": lambda scale: Exchange("hostile", MESSAGES, _many_turns(scale)),
    "settings that a response repeats": lambda scale: Exchange("unheld", RESPONSES, _long_echo(scale)),
}


def events(*values):
    return b"".join(b"data: %b\n\n" % (value if isinstance(value, bytes) else compact(value)) for value in values)


def completion(text, **more):
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop", **more}
    return compact({"choices": [choice], "usage": {"prompt_tokens": 20, "completion_tokens": 2}})


def stream(text, chunks=1):
    delta = events({"choices": [{"index": 0, "delta": {"content": text}}]})
    return delta * chunks + events({"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}, b"[DONE]")


def _embeddings(scale):
    numbers = random.Random(0)
    vector = compact([round(numbers.uniform(-1, 1), 11) for _ in range(1536)])
    return b'{"data":[%b]}' % b",".join(b'{"index":%d,"embedding":%b}' % (row, vector) for row in range(204 * scale))


def _logprobs(scale):
    entry = {"token": " the", "logprob": -1.234567, "bytes": [32, 116, 104, 101]}
    return completion("the", logprobs={"content": [entry | {"top_logprobs": [entry] * 20}] * (2500 * scale)})


def _response(scale, text="Ready."):
    item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}
    return {"id": "resp_1", "status": "completed", "output": [item] * scale}


def _many_blocks(scale):
    return compact({"content": [{"type": "text", "text": "z"}] * (20_000 * scale), "stop_reason": "end_turn"})


# What the upstream answers when a prompt starts with `reply=NAME@SCALE;`. A stream starts with `data:`.
REPLIES = {
    "embeddings": _embeddings,
    "base64": lambda scale: compact({"data": [{"embedding": "AAAz" * 2048}] * (204 * scale)}),
    "logprobs": _logprobs,
    "z-space": lambda scale: completion(filled("z ", 3 * MEGABYTE * scale)),
    "zqx": lambda scale: completion(filled("zqx", 3 * MEGABYTE * scale)),
    "tiny-events": lambda scale: stream("z", 10_000 * scale),
    "blocks": _many_blocks,
    "large-event": lambda scale: events({"type": "response.completed", "response": _response(scale, "z" * MEGABYTE)}),
    "response": lambda scale: compact(_response(scale)),
}


def _asking(tenant, reply, path=CHAT, **more):
    def exchange(scale):
        text = f"reply={reply}@{scale};"
        if path in (CHAT, MESSAGES):
            return Exchange(tenant, path, chat(text, max_tokens=1, **more))
        return Exchange(tenant, path, compact({"model": "chat", "input": text, **more}))

    return exchange


EXCHANGES = REQUESTS | {
    "a reply of 2,040 embeddings": _asking("unheld", "embeddings", EMBEDDINGS),
    "a reply with log probabilities": _asking("unheld", "logprobs"),
    'a reply of "z " repeated': _asking("unheld", "z-space"),
    'a held reply of "zqx" repeated': _asking("hostile", "zqx"),
    "a stream of tiny events": _asking("unheld", "tiny-events", stream=True),
    "the same, held and assembled": _asking("hostile", "tiny-events"),
    "a message of many blocks": _asking("unheld", "blocks", MESSAGES),
    "a stream with one large event": _asking("unheld", "large-event", RESPONSES, stream=True),
}
