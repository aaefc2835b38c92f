"""The official SDKs and LangChain, in tool conversations with strict providers."""

import json

import anthropic
import openai
import pytest
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import HumanMessage, SystemMessage, ToolMessage
from langchain_openai import AzureChatOpenAI, ChatOpenAI

from tests.support.deployment import UPSTREAM_KEY, key_of
from tests.support.provider import ANSWER, CALLS, render
from tests.support.requests import SCHEMA

QUESTION = {"role": "user", "content": "Weather? My card is 4111 1111 1111 1111."}
FUNCTION = {"name": "weather", "description": "The weather.", "parameters": SCHEMA}
both_ways = pytest.mark.parametrize("stream", [False, True])


def redacting(timing="auto"):
    return {"a": {"redact": {"detect": ["cards"]}, "timing": timing}}


@pytest.fixture(params=["openai held", "openai unheld", "azure", "azure-v1"])
def client(request, deploy, provider, cleanup):
    if request.param.startswith("openai"):
        timing = "always" if request.param == "openai held" else "off"
        return deploy(provider.url, kind="openai", tenants=redacting(timing)).sdk("a")
    gateway, options = (
        deploy(provider.root, kind="azure", tenants=redacting()),
        {"api_key": key_of("a"), "max_retries": 0},
    )
    if request.param == "azure":
        return cleanup.enter_context(
            openai.AzureOpenAI(azure_endpoint=gateway.url, api_version="2025-04-01-preview", **options)
        )
    return cleanup.enter_context(openai.OpenAI(base_url=gateway.url + "/openai/v1", **options))


@both_ways
def test_chat(client, provider, stream):
    def ask():
        options = {"model": "chat", "messages": messages, "tools": [{"type": "function", "function": FUNCTION}]}
        if not stream:
            return client.chat.completions.create(**options).choices[0].message
        with client.chat.completions.stream(**options) as events:
            return events.get_final_completion().choices[0].message

    messages = [QUESTION]
    first = ask()
    assert [(call.id, json.loads(call.function.arguments)) for call in first.tool_calls] == CALLS
    messages += [first, *({"role": "tool", "tool_call_id": call.id, "content": "mild"} for call in first.tool_calls)]
    assert ask().content == ANSWER
    first_prompt, second_prompt = (render(seen.body) for seen in provider.seen[:2])
    assert len(provider.reused[1]) >= len(first_prompt) - 1 and "4111" not in second_prompt


@both_ways
@pytest.mark.parametrize("chained", [False, True])
def test_responses(client, provider, stream, chained):
    def ask(**more):
        options = {"model": "chat", "instructions": "Be brief.", "tools": [{"type": "function", **FUNCTION}], **more}
        if not stream:
            return client.responses.create(**options)
        with client.responses.stream(**options) as events:
            return events.get_final_response()

    first = ask(input=[QUESTION])
    calls = [item for item in first.output if item.type == "function_call"]
    assert [(call.call_id, json.loads(call.arguments)) for call in calls] == CALLS
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "mild"} for call in calls]
    second = (
        ask(input=results, previous_response_id=first.id) if chained else ask(input=[QUESTION, *first.output, *results])
    )
    assert second.output_text == ANSWER and second.usage.input_tokens_details.cached_tokens == 0
    assert (second.instructions, second.tools[0].description) == ("Be brief.", "The weather.")


def test_embeddings_and_completions(client, provider):
    assert client.embeddings.create(model="chat", input=["one"]).data[0].embedding == [0.25, -1.0]
    assert client.completions.create(model="chat", prompt="one").choices[0].text == ANSWER
    assert "zqx" not in "".join(provider.prompts)
    assert [model.id for model in client.models.list()] == ["chat"]


def test_compaction_and_counting(client):
    assert client.responses.compact(model="chat", input=[QUESTION]).output[0].encrypted_content.startswith("sealed:")
    counted = client.responses.input_tokens.count(model="chat", input=[QUESTION]).input_tokens
    assert counted == client.responses.create(model="chat", input=[QUESTION]).usage.input_tokens


@both_ways
@pytest.mark.parametrize("timing", ["always", "off"])
def test_messages_with_signed_thinking(deploy, provider, stream, timing):
    client = deploy(provider.root, kind="anthropic", tenants=redacting(timing)).anthropic("a")
    options = {"model": "chat", "system": "Be brief.", "tools": [{"name": "weather", "input_schema": SCHEMA}]}
    options["extra_query"] = {"beta": "true"}

    def ask():
        if not stream:
            return client.beta.messages.create(messages=messages, max_tokens=2048, betas=["one", "two"], **options)
        with client.beta.messages.stream(messages=messages, max_tokens=2048, betas=["one", "two"], **options) as events:
            return events.get_final_message()

    messages = [QUESTION]
    first = ask()
    assert [(block.id, block.input) for block in first.content[1:]] == CALLS
    results = [{"type": "tool_result", "tool_use_id": block.id, "content": "mild"} for block in first.content[1:]]
    messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    second, seen = ask(), provider.seen[-1]
    assert second.content[-1].text == ANSWER and provider.reused[1]
    assert (second.usage.input_tokens, second.usage.cache_read_input_tokens) == (len(render(provider.seen[-1].body)), 0)
    assert (seen.path, seen.headers["x-api-key"]) == ("/v1/messages?beta=true", UPSTREAM_KEY)
    assert seen.headers["anthropic-beta"] == "one,two"
    assert seen.headers["anthropic-version"] == client.default_headers["anthropic-version"]
    assert client.messages.count_tokens(messages=messages, **options).input_tokens == second.usage.input_tokens


def test_anthropic_gets_its_own_errors_and_model_list(deploy, provider):
    gateway = deploy(provider.root, kind="anthropic")
    assert [model.display_name for model in gateway.anthropic("a").models.list(limit=1000)] == ["chat"]
    with pytest.raises(anthropic.AuthenticationError) as refused:
        gateway.anthropic("nobody").messages.create(model="chat", messages=[QUESTION], max_tokens=1)
    assert refused.value.body["error"]["type"] == "authentication_error" and refused.value.request_id
    reply = gateway.post("/v1/completions", json={"model": "chat", "prompt": "Hello"})
    assert "is not served on this route" in reply.text and not provider.seen


@both_ways
@pytest.mark.parametrize("api", ["chat", "responses", "azure", "anthropic"])
def test_langchain(deploy, provider, api, stream):
    gateway = deploy(
        provider.url if api in ("chat", "responses") else provider.root, kind=api if api[0] == "a" else "openai"
    )
    options = {"api_key": key_of("a"), "max_retries": 0}
    if api == "anthropic":
        model = ChatAnthropic(model="chat", base_url=gateway.url, max_tokens=2048, **options)
    elif api == "azure":
        model = AzureChatOpenAI(
            azure_deployment="chat", azure_endpoint=gateway.url, api_version="2024-10-21", **options
        )
    else:
        model = ChatOpenAI(model="chat", base_url=gateway.url + "/v1", use_responses_api=api == "responses", **options)

    def ask():
        if not stream:
            return model.bind_tools([FUNCTION]).invoke(messages)
        first, *rest = model.bind_tools([FUNCTION]).stream(messages)
        return sum(rest, first)

    messages = [SystemMessage("Be brief."), HumanMessage("Weather?")]
    first = ask()
    assert [(call["id"], call["args"]) for call in first.tool_calls] == CALLS
    messages += [first, *(ToolMessage("mild", tool_call_id=call["id"]) for call in first.tool_calls)]
    assert ask().text == ANSWER
