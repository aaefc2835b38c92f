"""Turning a request body into token ids, sampling settings and a schema. This runs in helper processes."""

from collections.abc import Iterable
from typing import NamedTuple, cast

import msgspec

from cachewall_backend.api.described_tools import DESCRIBED_FORMAT, with_tools_described
from cachewall_backend.api.schema import MAX_CHOICES, ChatRequest, CompletionRequest, Message, TokenizeRequest, Tool
from cachewall_backend.api.tools import FORCED_FORMAT, ToolFormat, detect_tool_format, forced_call_schema
from cachewall_backend.engine.request import Prompt, SamplingParams, too_long
from cachewall_backend.model.grammar import Schema, encode_schema
from cachewall_backend.model.tokenizer import Tokenizer
from cachewall_wire.errors import invalid

_DEFAULT_COMPLETION_TOKENS = 16


class PromptContext(NamedTuple):
    """What must be known of the model to build a prompt for it."""

    tokenizer: Tokenizer
    eos_tokens: frozenset[int]
    max_model_len: int


def build_prompts(body: ChatRequest | CompletionRequest, context: PromptContext) -> list[Prompt]:
    """Tokenize a request's prompts, and give each its limit of output tokens."""
    if isinstance(body, ChatRequest):
        max_tokens = body.max_completion_tokens or body.max_tokens
        default_max_tokens = context.max_model_len
        text = render_chat(body.messages, body.tools, context)
        token_lists = [_encode(text, context, add_special=False, max_tokens=max_tokens)]
    else:
        max_tokens = body.max_tokens
        default_max_tokens = _DEFAULT_COMPLETION_TOKENS
        token_lists = _tokenize_completion(body, context)

    prompts = []
    for tokens in token_lists:
        if not tokens:
            raise invalid("The prompt is empty.", "prompt")
        _check_token_ids(tokens, context, "prompt")
        if max_tokens:
            prompts.append(Prompt(tokens, max_tokens))
        else:
            remaining_tokens = context.max_model_len - len(tokens)
            prompts.append(Prompt(tokens, max(1, min(default_max_tokens, remaining_tokens))))
    return prompts


def tokenize(body: TokenizeRequest, context: PromptContext) -> list[int]:
    """Return the tokens of a `/tokenize` request. By default, a prompt gets special tokens and messages do not."""
    if body.messages is not None and body.prompt is None:
        text = render_chat(body.messages, body.tools, context, add_generation_prompt=body.add_generation_prompt)
        return _encode(text, context, add_special=bool(body.add_special_tokens))
    if body.prompt is not None and body.messages is None:
        return _encode(body.prompt, context, add_special=body.add_special_tokens is not False)
    raise invalid("Give either `prompt` or `messages`.")


def build_sampling(body: ChatRequest | CompletionRequest, context: PromptContext) -> SamplingParams:
    """Check and collect a request's sampling settings."""
    _check_token_ids(body.logit_bias, context, "logit_bias")
    _check_token_ids(body.stop_token_ids, context, "stop_token_ids")
    logprobs = _logprob_alternatives(body)
    stop_tokens = frozenset(body.stop_token_ids)
    if not body.ignore_eos:
        stop_tokens |= context.eos_tokens
    visible_special_tokens: frozenset[int] = frozenset()
    if tool_format := reply_tool_format(body, context):
        visible_special_tokens = context.tokenizer.ids_of(tool_format.special_tokens)
    return SamplingParams(
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=max(0, body.top_k),
        seed=body.seed,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        repetition_penalty=body.repetition_penalty,
        logit_bias=body.logit_bias,
        logprobs=logprobs,
        stop=(body.stop,) if isinstance(body.stop, str) else tuple(body.stop),
        stop_tokens=stop_tokens,
        visible_special_tokens=visible_special_tokens,
    )


def reply_tool_format(body: ChatRequest | CompletionRequest, context: PromptContext) -> ToolFormat | None:
    """Return the format of the reply's tool calls, or None if it may not have any."""
    if not isinstance(body, ChatRequest) or body.tool_choice == "none":
        return None
    if body.tool_choice != "auto":
        return FORCED_FORMAT
    if any(tool.function.strict for tool in body.tools):
        raise invalid("A strict tool is enforced only where `tool_choice` is `required` or names it.", "tools")
    if not body.tools:
        return None
    return _require_tool_format(context)


def reply_schema(body: ChatRequest | CompletionRequest, context: PromptContext) -> Schema | None:
    """Return the schema that a forced `tool_choice` or a `response_format` asks for, if either does."""
    if isinstance(body, ChatRequest) and body.tool_choice not in ("none", "auto"):
        return _forced_call_schema(body)
    response_format = body.response_format
    if response_format is None or response_format.type == "text":
        return None
    if reply_tool_format(body, context):
        message = "`response_format` would rule out every tool call; set `tool_choice` to `none`."
        raise invalid(message, "response_format")
    if response_format.json_schema is not None:
        schema = response_format.json_schema.schema
    elif response_format.type == "json_schema":
        raise invalid("`response_format.json_schema` is required.", "response_format")
    else:
        schema = {"type": "object"}
    return encode_schema(schema, "response_format")


def _require_tool_format(context: PromptContext) -> ToolFormat:
    """Return the tool format of the model's chat template, or raise a 400 if that format is not supported."""
    template = context.tokenizer.template
    if template is None or "tools" not in template.source:
        return DESCRIBED_FORMAT
    tool_format = detect_tool_format(template.source)
    if tool_format is None:
        raise invalid("This model's chat template calls tools in a form that is not supported.", "tools")
    return tool_format


def _logprob_alternatives(body: ChatRequest | CompletionRequest) -> int | None:
    """Return how many alternatives to report for each token, or None for no log probabilities at all."""
    if isinstance(body, CompletionRequest):
        return body.logprobs
    if body.logprobs:
        return body.top_logprobs or 0
    if body.top_logprobs:
        raise invalid("`top_logprobs` needs `logprobs: true`.", "top_logprobs")
    return None


def render_chat(
    messages: list[Message], tools: list[Tool], context: PromptContext, *, add_generation_prompt: bool = True
) -> str:
    """Return the prompt that the model's template makes of a chat."""
    turns = [message.for_template() for message in messages]
    definitions = msgspec.to_builtins(tools)
    uses_tools = bool(tools) or any(message.tool_calls for message in messages)
    if uses_tools and _require_tool_format(context) is DESCRIBED_FORMAT:
        turns, definitions = with_tools_described(turns, definitions), []
    return context.tokenizer.render_chat(turns, definitions, add_generation_prompt=add_generation_prompt)


def _forced_call_schema(body: ChatRequest) -> Schema:
    functions = [tool.function for tool in body.tools]
    if isinstance(body.tool_choice, Tool):
        functions = [function for function in functions if function.name == body.tool_choice.function.name]
    if not functions:
        raise invalid("`tool_choice` asks for a tool that `tools` does not have.", "tool_choice")
    parallel = body.parallel_tool_calls and body.tool_choice == "required"
    schema = forced_call_schema(msgspec.to_builtins(functions), parallel=parallel)
    return encode_schema(schema, "tools")


def _tokenize_completion(body: CompletionRequest, context: PromptContext) -> list[list[int]]:
    token_lists = []
    for prompt in _split_completion_prompts(body):
        if isinstance(prompt, str):
            token_lists.append(_encode(prompt, context, add_special=True, max_tokens=body.max_tokens))
        else:
            token_lists.append(prompt)
    return token_lists


def _split_completion_prompts(body: CompletionRequest) -> list[str | list[int]]:
    """Return a completion's `prompt` as a list of prompts, each a text or a list of token ids."""
    if isinstance(body.prompt, str):
        return [body.prompt]
    item_types = set(map(type, body.prompt))
    if len(item_types) > 1:
        raise invalid("`prompt` must be a text, a list of token ids, or a list of one of those.", "prompt")
    if not body.prompt or item_types == {int}:
        return [cast(list[int], body.prompt)]
    if len(body.prompt) * body.n > MAX_CHOICES:
        raise invalid(f"The number of prompts times `n` may be at most {MAX_CHOICES}.", "prompt")
    return cast(list[str | list[int]], body.prompt)


def _encode(text: str, context: PromptContext, *, add_special: bool, max_tokens: int | None = None) -> list[int]:
    """Tokenize a text, unless its length alone shows that it cannot fit. `max_tokens` is for that error's message."""
    min_tokens = context.tokenizer.min_token_count(text)
    if min_tokens > context.max_model_len:
        raise too_long(context.max_model_len, f"at least {min_tokens}", max_tokens or 1)
    return context.tokenizer.encode(text, add_special=add_special)


def _check_token_ids(tokens: Iterable[int], context: PromptContext, param: str) -> None:
    vocab_size = len(context.tokenizer.token_bytes)
    if min(tokens, default=0) < 0 or max(tokens, default=0) >= vocab_size:
        raise invalid(f"Token ids in `{param}` must be between 0 and {vocab_size - 1}.", param)
