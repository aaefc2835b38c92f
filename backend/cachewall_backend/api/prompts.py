"""From a request body to token ids and sampling settings. Tokenizing blocks: call it off the event loop."""

from collections.abc import Iterable
from typing import cast

import msgspec

from cachewall_backend.api.schema import MAX_CHOICES, ChatRequest, CompletionRequest, Message, TokenizeRequest, Tool
from cachewall_backend.api.tools import FORCED, ToolFormat, forced_schema, format_of
from cachewall_backend.engine.engine import Engine
from cachewall_backend.engine.request import Prompt, Sampling
from cachewall_backend.model.grammar import Constraint
from cachewall_wire.errors import invalid

_DEFAULT_COMPLETION_TOKENS = 16


def prompts_of(body: ChatRequest | CompletionRequest, engine: Engine) -> list[Prompt]:
    asked, default = body.max_tokens, engine.capacity.max_model_len
    if isinstance(body, ChatRequest):
        asked = body.max_completion_tokens or asked
        text = _render(body.messages, body.tools, engine)
        token_lists = [_encode(text, engine, add_special=False, max_tokens=asked)]
    else:
        default = _DEFAULT_COMPLETION_TOKENS
        token_lists = [
            _encode(item, engine, add_special=True, max_tokens=asked) if isinstance(item, str) else item
            for item in _completion_prompts(body)
        ]
    for tokens in token_lists:
        if not tokens:
            raise invalid("The prompt is empty.", "prompt")
        _check_vocabulary(tokens, engine, "prompt")
    room = engine.capacity.max_model_len
    return [Prompt(tokens, asked or max(1, min(default, room - len(tokens)))) for tokens in token_lists]


def tokens_of(body: TokenizeRequest, engine: Engine) -> list[int]:
    if body.messages is not None and body.prompt is None:
        text = _render(body.messages, body.tools, engine, add_generation_prompt=body.add_generation_prompt)
        return _encode(text, engine, add_special=bool(body.add_special_tokens))
    if body.prompt is not None and body.messages is None:
        return _encode(body.prompt, engine, add_special=body.add_special_tokens is not False)
    raise invalid("Give either `prompt` or `messages`.")


def sampling_of(body: ChatRequest | CompletionRequest, engine: Engine) -> Sampling:
    _check_vocabulary(body.logit_bias, engine, "logit_bias")
    _check_vocabulary(body.stop_token_ids, engine, "stop_token_ids")
    if isinstance(body, CompletionRequest):
        logprobs = body.logprobs
    elif body.logprobs:
        logprobs = body.top_logprobs or 0
    elif body.top_logprobs:
        raise invalid("`top_logprobs` needs `logprobs: true`.", "top_logprobs")
    else:
        logprobs = None
    eos = frozenset() if body.ignore_eos else engine.model.config.eos_tokens
    return Sampling(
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
        stop_tokens=eos | frozenset(body.stop_token_ids),
        spelled_tokens=engine.tokenizer.ids_of(form.special if (form := tool_format_of(body, engine)) else ()),
        constraint=_constraint(body, engine),
    )


def tool_format_of(body: ChatRequest | CompletionRequest, engine: Engine) -> ToolFormat | None:
    """How calls will stand in the reply, if it may have any."""
    if not isinstance(body, ChatRequest) or body.tool_choice == "none":
        return None
    if body.tool_choice != "auto":
        return FORCED
    if any(tool.function.strict for tool in body.tools):
        raise invalid("A strict tool is enforced only where `tool_choice` is `required` or names it.", "tools")
    return _template_format(engine) if body.tools else None


def _template_format(engine: Engine) -> ToolFormat:
    template = engine.tokenizer.template
    if (form := format_of(template.source) if template else None) is None:
        raise invalid(
            "This model's chat template has no tools, or calls them in a form that is not supported.", "tools"
        )
    return form


def _render(messages: list[Message], tools: list[Tool], engine: Engine, *, add_generation_prompt: bool = True) -> str:
    if tools or any(message.tool_calls for message in messages):
        _template_format(engine)
    turns = [message.for_template() for message in messages]
    return engine.tokenizer.render_chat(turns, msgspec.to_builtins(tools), add_generation_prompt=add_generation_prompt)


def _constraint(body: ChatRequest | CompletionRequest, engine: Engine) -> Constraint | None:
    grammars, eos, wanted = engine.tokenizer.grammars, engine.model.config.eos_tokens, body.response_format
    if isinstance(body, ChatRequest) and (choice := body.tool_choice) not in ("none", "auto"):
        functions = [
            tool.function
            for tool in body.tools
            if isinstance(choice, str) or tool.function.name == choice.function.name
        ]
        if not functions:
            raise invalid("`tool_choice` asks for a tool that `tools` does not have.", "tool_choice")
        schema = forced_schema(
            msgspec.to_builtins(functions), parallel=body.parallel_tool_calls and choice == "required"
        )
        return grammars.for_schema(schema, eos, "tools")
    if wanted is None or wanted.type == "text":
        return None
    if tool_format_of(body, engine):
        raise invalid(
            "`response_format` would rule out every tool call; set `tool_choice` to `none`.", "response_format"
        )
    if wanted.type == "json_schema" and wanted.json_schema is None:
        raise invalid("`response_format.json_schema` is required.", "response_format")
    return grammars.for_schema(
        wanted.json_schema.schema if wanted.json_schema else {"type": "object"}, eos, "response_format"
    )


def _completion_prompts(body: CompletionRequest) -> list[str | list[int]]:
    if isinstance(body.prompt, str):
        return [body.prompt]
    kinds = set(map(type, body.prompt))
    if len(kinds) > 1:
        raise invalid("`prompt` must be a text, a list of token ids, or a list of one of those.", "prompt")
    if kinds <= {int}:
        return [cast(list[int], body.prompt)]
    if len(body.prompt) * body.n > MAX_CHOICES:
        raise invalid(f"The number of prompts times `n` may be at most {MAX_CHOICES}.", "prompt")
    return cast(list[str | list[int]], body.prompt)


def _encode(text: str, engine: Engine, *, add_special: bool, max_tokens: int | None = None) -> list[int]:
    fewest = engine.tokenizer.fewest_tokens(text)
    if fewest > engine.capacity.max_model_len:
        raise engine.capacity.too_long(f"at least {fewest}", max_tokens or 1)
    return engine.tokenizer.encode(text, add_special=add_special)


def _check_vocabulary(tokens: Iterable[int], engine: Engine, param: str) -> None:
    size = engine.model.config.vocab_size
    if not 0 <= min(tokens, default=0) <= max(tokens, default=0) < size:
        raise invalid(f"Token ids in `{param}` must be between 0 and {size - 1}.", param)
