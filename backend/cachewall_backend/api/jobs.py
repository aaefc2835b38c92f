"""The jobs that helper processes do for the API. Nothing here may import torch, since the fork server loads it."""

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from cachewall_backend.api import prompts
from cachewall_backend.api.chat_renderer import ChatRenderer
from cachewall_backend.api.prompts import PromptContext
from cachewall_backend.api.public_prefix import find_public_pages
from cachewall_backend.api.reasoning import ReasoningBlock, find_reasoning_block
from cachewall_backend.api.reply_form import callable_tools, reply_grammar
from cachewall_backend.api.reply_grammar import GrammarWriter
from cachewall_backend.api.schema import Body, ChatRequest, CompletionRequest, TokenizeRequest, owner_of, validate
from cachewall_backend.api.token_masks import TokenMasks
from cachewall_backend.api.token_rules import TokenRules, reasoning_budget_of, token_rules
from cachewall_backend.api.tools import CallableTools
from cachewall_backend.engine.request import Prompt, SamplingParams
from cachewall_backend.memory.layout import PublicPages
from cachewall_backend.model.grammar import Grammar, GrammarSource, json_expression, load_vocabulary
from cachewall_backend.model.sampling_defaults import load_sampling_defaults
from cachewall_backend.model.tokenizer import Tokenizer
from cachewall_wire.body import RawBody, parse_object
from cachewall_wire.errors import ApiError, invalid


class HelperState:
    """What the fork server loads for a model, and so what each helper starts with."""

    def __init__(self, folder: Path, vocab_size: int, eos_tokens: frozenset[int]) -> None:
        self.tokenizer = Tokenizer(folder, vocab_size)
        self.renderer = ChatRenderer(self.tokenizer)
        self.eos_tokens = eos_tokens | self.tokenizer.eos_tokens
        self.sampling_defaults = load_sampling_defaults(folder)
        self.vocabulary: Any = None
        self.vocabulary_error = ""
        try:
            self.vocabulary = load_vocabulary(folder, vocab_size, self.eos_tokens)
        except ValueError as error:
            self.vocabulary_error = str(error)[:300]
        self.masks: TokenMasks | None = None  # only in a helper that serves one request

        # The libraries build some tables at their first use. Here that is done once, and not in each helper.
        self.tokenizer.encode("Warm up.", add_special=True)
        if self.vocabulary is not None:
            with suppress(ApiError):
                Grammar(GrammarSource("start: " + json_expression({"type": "object"}), ""), self.vocabulary)

    def context(self, max_model_len: int) -> PromptContext:
        """Return what a prompt of at most that length is built with."""
        return PromptContext(self.tokenizer, self.renderer, max_model_len, self.eos_tokens, self.sampling_defaults)

    def grammar_writer(self, param: str) -> GrammarWriter:
        """Return a writer for the grammar that a parameter asks for, or raise a 400 if the model can follow none."""
        if self.vocabulary is None:
            raise invalid(f"This model's tokenizer cannot be used with a schema: {self.vocabulary_error}", param)
        return GrammarWriter(self.vocabulary)


class Served(NamedTuple):
    """What the backend serves at present."""

    name: str
    max_model_len: int
    parses_reasoning: bool = True


class PreparedRequest(NamedTuple):
    """All that the backend needs of a request for generation, once its body has been checked and tokenized."""

    prompts: list[Prompt]
    n: int  # the choices that are generated for each prompt
    shown_choices: int  # the best of those, which the reply has
    sampling: SamplingParams
    shows_logprobs: bool
    echoes: list[str]  # the text that goes before the choices of each prompt, if any does
    rules: TokenRules | None
    reasoning: ReasoningBlock | None  # if the reply's reasoning is kept apart
    tools: CallableTools | None  # if the reply may have tool calls
    cache_salt: str | None
    cache_owner: str
    public: PublicPages
    stream: bool
    include_usage: bool


def prepare(
    state: HelperState, raw: RawBody, body_type: type[ChatRequest | CompletionRequest], served: Served
) -> PreparedRequest:
    """Parse, check and tokenize a request for generation."""
    body = _parse(raw, body_type, served)
    if body.stream_options and not body.stream:
        raise invalid("`stream_options` needs `stream: true`.", "stream_options")
    context = state.context(served.max_model_len)
    public = PublicPages()
    reasoning = None
    reasoning_budget = None
    tools = None
    echoes: list[str] = []
    generated_choices = body.n
    if isinstance(body, ChatRequest):
        text = prompts.render_chat(body, context)
        built_prompts = [prompts.chat_prompt(body, text, context)]
        public = find_public_pages(body, built_prompts[0].tokens, context)
        tools = callable_tools(body, state.renderer.tool_format)
        block = find_reasoning_block(state.tokenizer, text.rendered, text.prefix)
        reasoning_budget = reasoning_budget_of(body, block, built_prompts[0].max_tokens, state.tokenizer)
        if served.parses_reasoning:
            reasoning = block._replace(is_shown=not (body.reasoning and body.reasoning.exclude))
    else:
        built_prompts = prompts.completion_prompts(body, context)
        echoes = prompts.echoed_prompts(body, context)
        generated_choices = body.candidates
    sampling = prompts.build_sampling(body, _tags_to_parse(reasoning, tools), context)
    grammar = reply_grammar(body, state.renderer.tool_format, reasoning, state.grammar_writer)
    return PreparedRequest(
        prompts=built_prompts,
        n=generated_choices,
        shown_choices=body.n,
        sampling=sampling,
        shows_logprobs=sampling.logprobs is not None and body.logprobs is not None,
        echoes=echoes,
        rules=token_rules(body, grammar, reasoning_budget, context),
        reasoning=reasoning,
        tools=tools,
        cache_salt=body.cache_salt,
        cache_owner=body.cache_owner,
        public=public,
        stream=body.stream,
        include_usage=bool(body.stream_options and body.stream_options.include_usage),
    )


def tokenize(state: HelperState, raw: RawBody, served: Served) -> bytes:
    """Return the body of the reply to a `/tokenize` request."""
    body = _parse(raw, TokenizeRequest, served)
    tokens = prompts.tokenize(body, state.context(served.max_model_len))
    return msgspec.json.encode({"count": len(tokens), "max_model_len": served.max_model_len, "tokens": tokens})


def find_owner(state: HelperState, raw: RawBody) -> str:
    """Return the `cache_owner` of a body that is too large to be searched on the event loop."""
    return owner_of(raw.decompressed())


def compile_grammar(state: HelperState, rules: TokenRules) -> bytes:
    """Compile a request's grammar and other rules, keep them in this helper, and return the first token's mask."""
    state.masks = TokenMasks(rules, state.tokenizer, state.vocabulary)
    return state.masks.first_mask


def advance_grammar(state: HelperState, choice: int, token: int) -> bytes | None:
    """Move a choice past a token. Returns its next mask, or None if its reply is complete."""
    if state.masks is None:
        raise RuntimeError("this helper has compiled no grammar")
    return state.masks.advance(choice, token)


def _parse(raw: RawBody, body_type: type[Body], served: Served) -> Body:
    fields = parse_object(raw.decompressed())
    body = validate(fields, body_type)
    if fields.get("model") not in (None, served.name):
        raise ApiError("model_not_found", f"This server generates only with the model {served.name}.", param="model")
    return body


def _tags_to_parse(reasoning: ReasoningBlock | None, tools: CallableTools | None) -> list[str]:
    tags: list[str] = []
    if reasoning is not None:
        tags += reasoning.tags
    if tools is not None:
        tags += tools.format.tags
    return tags
