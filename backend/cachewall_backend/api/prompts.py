"""Turning a request body into token ids and sampling settings. This runs in helper processes."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar, cast

from cachewall_backend.api.chat_renderer import ChatRenderer
from cachewall_backend.api.schema import (
    MAX_CHOICES,
    ChatRequest,
    CompletionRequest,
    TokenizeRequest,
    as_list,
    template_variables,
)
from cachewall_backend.engine.request import Prompt, SamplingParams, too_long
from cachewall_backend.model.sampling_defaults import SamplingDefaults
from cachewall_backend.model.tokenizer import Tokenizer
from cachewall_wire.errors import invalid

_DEFAULT_COMPLETION_TOKENS = 16

# How a model that can fill a gap is asked to: its tokens for that, and the prompt that has them.
_INFILL_PROMPTS = {
    "<|fim_prefix|> <|fim_suffix|> <|fim_middle|>": "<|fim_prefix|>{prefix}<|fim_suffix|>{suffix}<|fim_middle|>",
    "<fim_prefix> <fim_suffix> <fim_middle>": "<fim_prefix>{prefix}<fim_suffix>{suffix}<fim_middle>",
    "[PREFIX] [SUFFIX]": "[SUFFIX]{suffix}[PREFIX]{prefix}",
}

Value = TypeVar("Value")


class PromptContext(NamedTuple):
    """What must be known of the model to build a prompt for it."""

    tokenizer: Tokenizer
    renderer: ChatRenderer
    max_model_len: int
    eos_tokens: frozenset[int] = frozenset()
    sampling: SamplingDefaults = SamplingDefaults()


class ChatText(NamedTuple):
    """A chat's prompt as text."""

    rendered: str  # by the template, up to where the reply begins
    prefix: str  # of the reply, if the client gave one


def render_chat(body: ChatRequest | TokenizeRequest, context: PromptContext) -> ChatText:
    """Return the text of a request's messages and tools."""
    messages = list(body.messages or ())
    prefix = ""
    if len(messages) > 1 and messages[-1].role == "assistant" and (messages[-1].prefix or messages[-1].partial):
        prefix = messages.pop().text()
    asks_for_reply = isinstance(body, ChatRequest) or body.add_generation_prompt
    variables = template_variables(body)
    rendered = context.renderer.render(messages, body.tools, variables, add_generation_prompt=asks_for_reply)
    return ChatText(rendered, prefix)


def chat_prompt(body: ChatRequest, text: ChatText, context: PromptContext) -> Prompt:
    """Tokenize a chat, and give it its limit of output tokens."""
    max_tokens = body.max_completion_tokens or body.max_tokens
    _check_min_tokens(body.min_tokens, max_tokens)
    tokens = _encode(text.rendered + text.prefix, context, add_special=False)
    return _limited_prompt(tokens, max_tokens or context.max_model_len, context)


def completion_prompts(body: CompletionRequest, context: PromptContext) -> list[Prompt]:
    """Tokenize a legacy completion's prompts, and give each its limit of output tokens."""
    _check_min_tokens(body.min_tokens, body.max_tokens)
    _check_best_of(body)
    max_tokens = body.max_tokens or max(_DEFAULT_COMPLETION_TOKENS, body.min_tokens)
    return [_limited_prompt(tokens, max_tokens, context) for tokens in _tokenize_completion(body, context)]


def echoed_prompts(body: CompletionRequest, context: PromptContext) -> list[str]:
    """Return the text that goes before the choices of each prompt, if the request has `echo`. Its ids must be valid."""
    if not body.echo:
        return []
    if body.logprobs is not None:
        raise invalid("`echo` cannot go with `logprobs`: those of a prompt are not computed.", "echo")
    texts = []
    for prompt in _split_completion_prompts(body):
        if isinstance(prompt, str):
            texts.append(prompt)
        else:
            texts.append(b"".join(context.tokenizer.token_bytes[token] for token in prompt).decode(errors="replace"))
    return texts


def tokenize(body: TokenizeRequest, context: PromptContext) -> list[int]:
    """Return the tokens of a `/tokenize` request. By default, a prompt gets special tokens and messages do not."""
    if body.messages is not None and body.prompt is None:
        text = render_chat(body, context)
        return _encode(text.rendered + text.prefix, context, add_special=bool(body.add_special_tokens))
    if body.prompt is not None and body.messages is None:
        return _encode(body.prompt, context, add_special=body.add_special_tokens is not False)
    raise invalid("Give either `prompt` or `messages`.")


def build_sampling(
    body: ChatRequest | CompletionRequest, tags: Sequence[str], context: PromptContext
) -> SamplingParams:
    """Check and collect a request's sampling settings. The reply's parsers need to see the `tags` in its text."""
    check_token_ids(body.logit_bias, context, "logit_bias")
    check_token_ids(body.stop_token_ids, context, "stop_token_ids")
    logprobs = _logprob_alternatives(body)
    stop_tokens = frozenset(body.stop_token_ids)
    if not body.ignore_eos:
        stop_tokens |= context.eos_tokens
    visible_special_tokens = context.tokenizer.ids_of(tags)
    defaults = context.sampling
    return SamplingParams(
        temperature=_given_or(body.temperature, defaults.temperature),
        top_p=_given_or(body.top_p, defaults.top_p),
        top_k=max(0, _given_or(body.top_k, defaults.top_k)),
        min_p=_given_or(body.min_p, defaults.min_p),
        seed=body.seed,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        repetition_penalty=_given_or(body.repetition_penalty, defaults.repetition_penalty),
        logit_bias=body.logit_bias,
        logprobs=logprobs,
        stop=tuple(as_list(body.stop)),
        stop_tokens=stop_tokens,
        min_tokens=body.min_tokens,
        skip_special_tokens=body.skip_special_tokens,
        visible_special_tokens=visible_special_tokens,
    )


def _given_or(given: Value | None, default: Value) -> Value:
    return default if given is None else given


def _check_min_tokens(min_tokens: int, max_tokens: int | None) -> None:
    if max_tokens is not None and min_tokens > max_tokens:
        raise invalid("`min_tokens` may not be more than `max_tokens`.", "min_tokens")


def _check_best_of(body: CompletionRequest) -> None:
    if body.candidates < body.n:
        raise invalid("`best_of` may not be less than `n`.", "best_of")
    if body.candidates > body.n and body.stream:
        raise invalid("The best choices are known only at the end, so `best_of` cannot be streamed.", "best_of")


def _limited_prompt(tokens: list[int], max_tokens: int, context: PromptContext) -> Prompt:
    """Lower `max_tokens` to the room that a prompt leaves. The engine refuses one that leaves none."""
    if not tokens:
        raise invalid("The prompt is empty.", "prompt")
    check_token_ids(tokens, context, "prompt")
    remaining_tokens = context.max_model_len - len(tokens)
    return Prompt(tokens, max(1, min(max_tokens, remaining_tokens)))


def _logprob_alternatives(body: ChatRequest | CompletionRequest) -> int | None:
    """Return how many alternatives to report for each token, or None for no log probabilities at all."""
    if isinstance(body, CompletionRequest):
        if body.logprobs is None and body.candidates > body.n:
            return 0  # The choices are ranked by them.
        return body.logprobs
    if body.logprobs is True:
        return body.top_logprobs or 0
    if body.logprobs:
        return body.top_logprobs or body.logprobs
    if body.top_logprobs:
        raise invalid("`top_logprobs` needs `logprobs: true`.", "top_logprobs")
    return None


def _tokenize_completion(body: CompletionRequest, context: PromptContext) -> list[list[int]]:
    token_lists = []
    for prompt in _split_completion_prompts(body):
        if body.suffix:
            token_lists.append(_encode(_infill_prompt(prompt, body.suffix, context), context, add_special=True))
        elif isinstance(prompt, str):
            token_lists.append(_encode(prompt, context, add_special=True))
        else:
            token_lists.append(prompt)
    return token_lists


def _infill_prompt(prefix: str | list[int], suffix: str, context: PromptContext) -> str:
    """Return the prompt that asks for the text between a prefix and a suffix."""
    if not isinstance(prefix, str):
        raise invalid("`suffix` needs a prompt of text, and not of token ids.", "suffix")
    for token_names, prompt in _INFILL_PROMPTS.items():
        tokens = token_names.split()
        if len(context.tokenizer.ids_of(tokens)) == len(tokens):
            return prompt.format(prefix=prefix, suffix=suffix)
    raise invalid("This model has no tokens for filling a gap, so it cannot take a `suffix`.", "suffix")


def _split_completion_prompts(body: CompletionRequest) -> list[str | list[int]]:
    """Return a completion's `prompt` as a list of prompts, each a text or a list of token ids."""
    if isinstance(body.prompt, str):
        return [body.prompt]
    item_types = set(map(type, body.prompt))
    if len(item_types) > 1:
        raise invalid("`prompt` must be a text, a list of token ids, or a list of one of those.", "prompt")
    if not body.prompt or item_types == {int}:
        return [cast(list[int], body.prompt)]
    if len(body.prompt) * body.candidates > MAX_CHOICES:
        raise invalid(f"The number of prompts times `n`, or `best_of`, may be at most {MAX_CHOICES}.", "prompt")
    return cast(list[str | list[int]], body.prompt)


def _encode(text: str, context: PromptContext, *, add_special: bool) -> list[int]:
    """Tokenize a text, unless its length alone shows that it cannot fit."""
    min_tokens = context.tokenizer.min_token_count(text)
    if min_tokens > context.max_model_len:
        raise too_long(context.max_model_len, f"at least {min_tokens}", 1)
    return context.tokenizer.encode(text, add_special=add_special)


def check_token_ids(tokens: Iterable[int], context: PromptContext, param: str) -> None:
    """Raise a 400 unless the vocabulary has all the tokens."""
    vocab_size = len(context.tokenizer.token_bytes)
    if min(tokens, default=0) < 0 or max(tokens, default=0) >= vocab_size:
        raise invalid(f"Token ids in `{param}` must be between 0 and {vocab_size - 1}.", param)
