import json
import shutil

import pytest
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel

from cachewall_backend.model.tokenizer import Tokenizer
from tests.support.model import real_model_folder, serve_engine
from tests.support.tiny import TOOL_TEMPLATE

CITY = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "parameters": CITY | {"$defs": {"city": {"enum": ["Graz", "Lima"]}}}},
    }
]
ASK = [{"role": "user", "content": "What is the weather in Lima?"}]
CALL = '{"name": "weather", "arguments": {"city": "Lima"}}'


@pytest.fixture(scope="module")
def folder_with_tools(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    shutil.copy(real_model_folder() / "tokenizer.json", folder)
    (folder / "chat_template.jinja").write_text(TOOL_TEMPLATE)
    return folder


@pytest.mark.parametrize("stream", [False, True])
def test_a_forced_call_and_its_result_go_through_the_template(new_engine, folder_with_tools, cleanup, stream):
    engine = new_engine()
    engine.tokenizer = Tokenizer(folder_with_tools, engine.model.config.vocab_size)
    backend = cleanup.enter_context(serve_engine(engine, folder=folder_with_tools))
    options = {
        "model": "served",
        "messages": ASK,
        "tools": TOOLS,
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "temperature": 0,
    }
    if stream:
        with backend.sdk.chat.completions.stream(**options) as events:
            choice = events.get_final_completion().choices[0]
    else:
        choice = backend.sdk.chat.completions.create(**options).choices[0]
    (call,) = choice.message.tool_calls
    city = json.loads(call.function.arguments)["city"]
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather") and city in ("Graz", "Lima")
    turns = [
        *ASK,
        {"role": "assistant", "tool_calls": [call.to_dict()]},
        {"role": "tool", "tool_call_id": call.id, "content": "mild"},
    ]
    tokens = backend.http.post("/tokenize", json={"messages": turns, "tools": TOOLS}).json()["tokens"]
    prompt = b"".join(engine.tokenizer.token_bytes[token] for token in tokens).decode()
    assert '"weather"' in prompt and f"<tool_call>{city}</tool_call>" in prompt and "mild" in prompt
    assert (
        backend.sdk.chat.completions.create(model="served", messages=turns, tools=TOOLS, max_tokens=4)
        .choices[0]
        .message.content
    )


def test_a_template_that_has_no_tools_gets_them_as_text(start_backend):
    backend = start_backend()

    def prompt_of(messages):
        tokens = backend.http.post("/tokenize", json={"messages": messages, "tools": TOOLS}).json()["tokens"]
        return b"".join(backend.engine.tokenizer.token_bytes[token] for token in tokens).decode()

    first = [{"role": "system", "content": "Be brief."}, *ASK]
    call = {"id": "1", "function": {"name": "weather", "arguments": '{"city":"Lima"}'}}
    second = [*first, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "mild"}]
    assert prompt_of(first).index("Be brief.") < prompt_of(first).index('"Graz"')
    assert prompt_of(second).startswith(f"{prompt_of(first)}<tool_call>{CALL}</tool_call>")
    assert "user\n<tool_response>mild</tool_response>" in prompt_of(second)
    assert '"Graz"' in prompt_of(ASK)


def test_replies_keep_to_a_schema_and_the_metrics_count_them(start_backend):
    class Verdict(BaseModel):
        warm: bool
        dry: bool

    backend = start_backend()
    reply = backend.sdk.chat.completions.parse(
        model="served", messages=ASK, response_format=Verdict, n=3, seed=1, temperature=1.5
    )
    assert [(type(choice.message.parsed), choice.finish_reason) for choice in reply.choices] == [(Verdict, "stop")] * 3
    anything = backend.sdk.chat.completions.create(
        model="served", messages=ASK, response_format={"type": "json_object"}, max_tokens=3
    )
    assert anything.choices[0].message.content.startswith("{")
    impossible = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "thing"}}}
    assert (
        backend.http.post(
            "/v1/chat/completions", json={"model": "served", "messages": ASK, "response_format": impossible}
        ).status_code
        == 400
    )
    figures = {
        s.name: s.value
        for family in text_string_to_metric_families(backend.http.get("/metrics").text)
        for s in family.samples
    }
    assert (
        figures["cachewall_backend_generated_tokens_total"]
        == reply.usage.completion_tokens + anything.usage.completion_tokens
    )
    assert (
        figures["cachewall_backend_ownership_violations_total"] == 0 < figures["cachewall_backend_zeroed_pages_total"]
    )
