"""Generated requests in every dialect that can be marked. Whatever the tenant chose has `CHOSEN` in it.

Hypothesis supplies the seed, so a failure repeats.
"""

from hypothesis import strategies as st

CHOSEN = "SECRET"
TOOL_NAME = "ToolId"  # in place of `CHOSEN` in a tool's name, if that is a plain identifier

_TEXT = f"{CHOSEN} text"
_DATA = f"{CHOSEN}AA"  # valid base64
_SCHEMA = {"type": "object", "properties": {CHOSEN: {"type": "string", "description": _TEXT}}}
_ROLES = ["system", "developer", "user", "user", "user", "assistant", "assistant", "call", "result"]
_OPENINGS = [[], ["user"], ["system"], ["system", "user"], ["system", "user"], ["developer", "user"]]


def requests(dialect):
    return st.randoms(use_true_random=True).map(lambda random: request_from(random, dialect))


def request_from(random, dialect):
    return {"chat": _Chat, "responses": _Responses, "messages": _Messages}[dialect](random).request()


class _Writer:
    """What the dialects have in common."""

    text_type = "text"

    def __init__(self, random):
        self.random = random

    def request(self):
        roles = self.random.choice(_OPENINGS) + self.random.choices(_ROLES, k=self.random.choice([0, 1, 2, 3, 7]))
        request = {"model": "chat", **self.conversation([self.turn(role) for role in roles or ["user"]])}
        if self.chance(0.5):
            names = [self.tool_name(at) for at in range(self.random.choice([1, 2, 3, 4, 4, 20]))]
            request["tools"] = [self.tool(name) for name in names]
            if self.chance(0.3):
                request["tool_choice"] = self.tool_choice(self.random.choice(names))
        if self.chance(0.3):
            request |= self.output(self.schema())
        return request

    def chance(self, share):
        return self.random.random() < share

    def some(self, share, **fields):
        return {key: value for key, value in fields.items() if self.chance(share)}

    def shuffled(self, fields):
        return dict(self.random.sample(list(fields.items()), len(fields)))

    def content(self, role):
        if self.chance(0.6):
            return self.random.choice([_TEXT, _TEXT, _TEXT, ""])
        return [self.part(role) for _ in range(self.random.randint(0, 3))]

    def part(self, role):
        if self.chance(0.5 if role == "user" else 0.05):
            return self.random.choice([self.image, self.image, *self.attachments])
        return {"type": self.text_type, "text": self.random.choice([_TEXT, _TEXT, ""])}

    def schema(self):
        extra = self.some(0.4, description=_TEXT, title=_TEXT, **{"$defs": {CHOSEN: {"type": "string"}}})
        return self.shuffled(_SCHEMA | extra)

    def tool_name(self, at):
        if self.chance(0.01):
            return _TEXT
        return f"{self.random.choice('amz')}{TOOL_NAME}{at}"

    def definition(self, name, schema_key="parameters"):
        return self.shuffled({"name": name, schema_key: self.schema(), **self.some(0.7, description=_TEXT)})

    def named_schema(self, schema):
        return self.shuffled({"schema": schema, **self.some(0.7, name=CHOSEN), **self.some(0.3, description=_TEXT)})

    def tool_options(self):
        return self.some(0.15, defer_loading=True) | self.some(0.03, allowed_callers=[_TEXT])


class _Chat(_Writer):
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{_DATA}"}}
    attachments = (
        {"type": "input_audio", "input_audio": {"data": _DATA, "format": "wav"}},
        {"type": "file", "file": {"filename": _TEXT, "file_data": f"data:application/pdf;base64,{_DATA}"}},
    )

    def conversation(self, turns):
        return {"messages": turns}

    def turn(self, role):
        if role == "call":
            call = {"name": CHOSEN, "arguments": f'{{"note": "{_TEXT}"}}'}
            calls = [{"id": f"{CHOSEN}123", "type": "function", "function": call}]
            return {"role": "assistant", "content": self.random.choice([None, _TEXT]), "tool_calls": calls}
        if role == "result":
            return {"role": "tool", "tool_call_id": f"{CHOSEN}123", "content": _TEXT, **self.some(0.3, name=CHOSEN)}
        reasoning = self.some(0.3 if role == "assistant" else 0.02, reasoning_content=_TEXT)
        return self.shuffled({"role": role, "content": self.content(role), **self.some(0.2, name=CHOSEN), **reasoning})

    def tool(self, name):
        if self.chance(0.15):
            return {"type": "custom", "custom": {"name": name, "description": _TEXT}}
        return {"type": "function", "function": self.definition(name)}

    def tool_choice(self, name):
        named = {"type": "function", "function": {"name": name}}
        allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [named]}}
        return self.random.choice(["none", named, allowed])

    def output(self, schema):
        return {"response_format": {"type": "json_schema", "json_schema": self.named_schema(schema)}}


class _Responses(_Writer):
    text_type = "input_text"
    image = {"type": "input_image", "image_url": f"data:image/png;base64,{_DATA}"}
    attachments = ({"type": "input_file", "filename": _TEXT, "file_data": f"data:application/pdf;base64,{_DATA}"},)

    def conversation(self, turns):
        return {"input": _TEXT if self.chance(0.05) else turns, **self.some(0.3, instructions=_TEXT)}

    def turn(self, role):
        if role == "call":
            return {"type": "function_call", "call_id": CHOSEN, "name": CHOSEN, "arguments": f'{{"note": "{_TEXT}"}}'}
        if role == "result":
            return {"type": "function_call_output", "call_id": CHOSEN, "output": _TEXT}
        if role == "assistant" and self.chance(0.2):
            return {"type": "reasoning", "summary": [{"type": "summary_text", "text": _TEXT}]}
        if role == "developer" and self.chance(0.05):
            return {"type": "additional_tools", "role": role, "tools": [self.own_tool(TOOL_NAME)]}
        return {"role": role, "content": self.content(role), **self.some(0.3, type="message")}

    def tool(self, name):
        if self.chance(0.1):
            return self.random.choice([{"type": "web_search"}, {"type": "tool_search", "description": _TEXT}])
        if self.chance(0.2):
            inner = [self.own_tool(self.random.choice([name, self.tool_name(at)])) for at in range(2)]
            return {"type": "namespace", "name": name, "description": _TEXT, "tools": inner}
        return self.own_tool(name)

    def own_tool(self, name):
        if self.chance(0.25):
            return {"type": "custom", "name": name, "description": _TEXT}
        return {"type": "function", **self.definition(name), **self.tool_options()}

    def tool_choice(self, name):
        named = {"type": "function", "name": name}
        return self.random.choice(["none", named, {"type": "allowed_tools", "mode": "auto", "tools": [named]}])

    def output(self, schema):
        return {"text": {"format": {"type": "json_schema", **self.named_schema(schema)}}}


class _Messages(_Writer):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": _DATA}}
    attachments = ({"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": _TEXT}},)

    def conversation(self, turns):
        if turns[0]["role"] == "system" and len(turns) > 1 and self.chance(0.8):
            return {"system": turns[0]["content"], "messages": turns[1:], "max_tokens": 16}
        return {"messages": turns, "max_tokens": 16}

    def turn(self, role):
        if role == "call":
            use = {"type": "tool_use", "id": CHOSEN, "name": CHOSEN, "input": {"note": _TEXT}}
            return {"role": "assistant", "content": [use]}
        if role == "result":
            result = {"type": "tool_result", "tool_use_id": CHOSEN, "content": _TEXT}
            return {"role": "user", "content": [result, *(self.part("user") for _ in range(self.random.randint(0, 1)))]}
        return {"role": "system" if role == "developer" else role, "content": self.content(role)}

    def tool(self, name):
        if self.chance(0.1):
            return {"type": "web_search_20250305", "name": "web_search", **self.some(0.3, allowed_domains=[_TEXT])}
        return self.definition(name, "input_schema") | self.tool_options()

    def tool_choice(self, name):
        return self.random.choice([{"type": "any"}, {"type": "tool", "name": name}])

    def output(self, schema):
        return {"output_config": {"format": {"type": "json_schema", "schema": schema}}}
