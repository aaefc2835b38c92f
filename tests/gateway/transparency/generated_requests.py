"""Random requests that breach no wall. Each function takes a `random.Random` and the upstream's kind."""

import json

from tests.support.requests import IMAGE, SCHEMA

_WORDS = [
    "mild",
    "Kōbe",
    "東京",
    "🌦",
    'a "quote"',
    "back\\slash",
    "two\nlines",
    "\u2028",
    "data: [DONE]",
    " ",
    "z",
    "zq",
]


def text(rng):
    """Its words are awkward for JSON, for SSE, or for the scanner, which holds back what may start a canary."""
    return "It " + " ".join(rng.choices(_WORDS, k=rng.randint(1, 4)))


def arguments(rng):
    return rng.choice([{}, {"city": text(rng)}, {"zone": [1.5, None, 2**53 + 1], "city": text(rng)}])


def some(rng, **fields):
    """About half of the fields, in any order."""
    chosen = [field for field in fields.items() if rng.random() < 0.5]
    rng.shuffle(chosen)
    return dict(chosen)


def _function(rng, name):
    return {"name": name, "parameters": SCHEMA, **some(rng, description=text(rng), strict=False)}


def _sampling(rng, kind):
    fields = some(rng, temperature=0, top_p=0.9, seed=7, stop=["."], presence_penalty=0.5, logit_bias={"50": -1})
    fields |= some(rng, user="ann", stream_options={"include_usage": rng.random() < 0.7})
    if kind == "vllm":
        fields |= some(rng, top_k=5, min_p=0.1, repetition_penalty=1.1)
    return fields


def chat(rng, kind):
    def content():
        parts = [{"type": "text", "text": text(rng)}, {"type": "image_url", "image_url": {"url": IMAGE}}]
        return rng.choice([text(rng), parts[:1], parts, parts[::-1]])

    messages = [{"role": role, "content": text(rng)} for role in rng.choice([[], ["system"], ["developer"]])]
    messages.append({"role": "user", "content": content()})
    for turn in range(rng.randint(0, 2)):
        function = {"name": "weather", "arguments": json.dumps(arguments(rng))}
        call = {"id": f"call_{turn}", "type": "function", "function": function}
        messages += [
            {"role": "assistant", "content": rng.choice([None, "", text(rng)]), "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": text(rng)},
            {"role": "user", "content": content(), **some(rng, name="ann")},
        ]
    request = {"model": "chat", "messages": messages, **_sampling(rng, kind)}
    if rng.random() < 0.6:
        request["tools"] = [{"type": "function", "function": _function(rng, name)} for name in ("weather", "clock")]
        choice = rng.choice(["auto", "required", {"type": "function", "function": {"name": "clock"}}])
        request |= some(rng, tool_choice=choice, parallel_tool_calls=True)
    schema = {"type": "json_schema", "json_schema": {"name": "report", "schema": SCHEMA, "strict": True}}
    request |= some(rng, response_format=rng.choice([schema, {"type": "json_object"}]), max_completion_tokens=64)
    if kind == "vllm":
        return request | some(rng, chat_template_kwargs={"enable_thinking": False})
    return request | some(rng, reasoning_effort="low", verbosity="low", prompt_cache_key="session")


def completions(rng, kind):
    prompt = rng.choice([text(rng), [text(rng)], list(range(100))])  # as many as a reply reports
    return {"model": "chat", "prompt": prompt, **_sampling(rng, kind), **some(rng, max_tokens=64, echo=False)}


def responses(rng, kind):
    def said(role):
        parts = [{"type": "input_text", "text": text(rng)}]
        if role == "user" and rng.random() < 0.3:
            parts.append({"type": "input_image", "image_url": IMAGE, "detail": "low"})
        return {"role": role, "content": rng.choice([text(rng), parts]), **some(rng, type="message")}

    def history(call_id):
        answer = [{"type": "output_text", "text": text(rng), "annotations": []}]
        task = [{"type": "input_text", "text": text(rng)}]
        return [
            [{"type": "message", "role": "assistant", "content": answer, **some(rng, phase="commentary")}],
            [
                {"type": "function_call", "call_id": call_id, "name": "clock", "arguments": json.dumps(arguments(rng))},
                {"type": "function_call_output", "call_id": call_id, "output": rng.choice([text(rng), task])},
            ],
            [
                {"type": "custom_tool_call", "call_id": call_id, "name": "exec", "input": text(rng)},
                {"type": "custom_tool_call_output", "call_id": call_id, "output": text(rng)},
            ],
            [
                {
                    "type": "reasoning",
                    "summary": [{"type": "summary_text", "text": text(rng)}],
                    "encrypted_content": "gA",
                }
            ],
            [{"type": "agent_message", "author": "/root", "recipient": "/root/tests", "content": task}],
            [{"type": "configuration_update", "reasoning": {"effort": "high"}}],
            [{"type": "future_note", "note": text(rng)}],
        ]

    items = [said(role) for role in rng.choice([["user"], ["developer", "user"], ["system", "user", "user"]])]
    for turn in range(rng.randint(0, 3)):
        items += rng.choice(history(f"call_{turn}"))
    request = {"model": "chat", "input": items if rng.random() < 0.8 else text(rng)}
    if rng.random() < 0.6:
        request["tools"] = [{"type": "function", **_function(rng, "weather")}]
        namespace = {"type": "namespace", "name": "time", "tools": [{"type": "function", **_function(rng, "clock")}]}
        search = {"type": "web_search", "filters": {"blocked_domains": ["example.com"]}}
        request["tools"] += rng.sample([namespace, {"type": "custom", "name": "exec"}, search], k=rng.randint(0, 3))
        rng.shuffle(request["tools"])
        request |= some(rng, tool_choice=rng.choice(["required", {"type": "function", "name": "weather"}]))
    output = {"format": {"type": "json_schema", "name": "report", "schema": SCHEMA}}
    request |= some(rng, instructions=text(rng), text=output, temperature=0, max_output_tokens=64, store=False)
    request |= some(rng, reasoning={"effort": "low", "summary": "auto"}, include=["reasoning.encrypted_content"])
    return request | some(rng, metadata={"run": "7"}, parallel_tool_calls=False)


def messages(rng, kind):
    def block():
        return {"type": "text", "text": text(rng), **some(rng, cache_control={"type": "ephemeral"})}

    def content():
        image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "iVBORw0KGgo="}}
        return rng.choice([text(rng), [block()], [block(), image], [image, block()]])

    turns = [{"role": "user", "content": content()}]
    for turn in range(rng.randint(0, 2)):
        thinking = {"type": "thinking", "thinking": text(rng), "signature": "c2lnbmVk"}
        unknown = {"type": "future_note", "note": text(rng)}
        blocks = rng.sample([thinking, {"type": "redacted_thinking", "data": "c2VjcmV0"}, block(), unknown], k=2)
        blocks.append({"type": "tool_use", "id": f"toolu_{turn}", "name": "weather", "input": arguments(rng)})
        result = {"type": "tool_result", "tool_use_id": f"toolu_{turn}", "content": content()}
        turns += [
            {"role": "assistant", "content": blocks},
            {"role": "user", "content": [result | some(rng, is_error=True, status="failed")]},
        ]
    request = {"model": "chat", "messages": turns, "max_tokens": 2048}
    if rng.random() < 0.6:
        request["tools"] = [{"name": "weather", "input_schema": SCHEMA, **some(rng, description=text(rng))}]
        fetch = {"type": "web_fetch_20260209", "name": "web_fetch", "allowed_domains": ["example.com"], "max_uses": 2}
        deferred = {"name": "clock", "input_schema": SCHEMA, "defer_loading": True}
        request["tools"] += rng.sample([fetch, deferred], k=rng.randint(0, 2))
        request |= some(rng, tool_choice=rng.choice([{"type": "any"}, {"type": "tool", "name": "weather"}]))
    request |= some(rng, system=rng.choice([text(rng), [block(), block()]]), stop_sequences=["."], top_k=5)
    output = some(rng, effort="low", format={"type": "json_schema", "schema": SCHEMA})
    return request | some(rng, thinking={"type": "adaptive"}, output_config=output, metadata={"user_id": "ann"})
