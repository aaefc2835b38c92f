"""From a request body to token ids and sampling settings. Tokenizing blocks: call it off the event loop."""

from collections.abc import Iterable
from typing import cast

from cachewall_backend.api.schema import MAX_CHOICES, ChatRequest, CompletionRequest, TokenizeRequest
from cachewall_backend.engine.engine import Engine
from cachewall_backend.engine.request import Prompt, Sampling
from cachewall_wire.errors import invalid

_DEFAULT_COMPLETION_TOKENS = 16


def prompts_of(body: ChatRequest | CompletionRequest, engine: Engine) -> list[Prompt]:
    asked, default = body.max_tokens, engine.capacity.max_model_len
    if isinstance(body, ChatRequest):
        asked = body.max_completion_tokens or asked
        text = engine.tokenizer.render_chat([message.for_template() for message in body.messages])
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
        messages = [message.for_template() for message in body.messages]
        text = engine.tokenizer.render_chat(messages, add_generation_prompt=body.add_generation_prompt)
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
