"""Formatting the engine's outputs as chat completions and as legacy completions."""

import secrets
import time
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from cachewall_backend.api.tools import ToolCallParser
from cachewall_backend.engine.request import Output, Request, Sample
from cachewall_backend.model.tokenizer import Tokenizer

Json = dict[str, Any]


class ReplyFormatter(ABC):
    """Formats one request's reply, whole or chunk by chunk, and counts its usage."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self, request: Request, model: str, tokenizer: Tokenizer, new_parser: Callable[[], ToolCallParser] | None
    ) -> None:
        self._parsers: dict[int, ToolCallParser] | None = None  # by choice, if the reply may have tool calls
        if new_parser:
            self._parsers = defaultdict(new_parser)
        self._request = request
        self._token_bytes = tokenizer.token_bytes
        self._header = {"id": self.id_prefix + secrets.token_hex(12), "created": int(time.time()), "model": model}
        self._sent_tokens: Counter[int] = Counter()  # by choice
        self._sent_characters: Counter[int] = Counter()  # by choice

    def whole(self, outputs: Sequence[Output]) -> Json:
        """Return the body of a reply that is not streamed."""
        by_choice: list[list[Output]] = [[] for _ in range(self._request.choices)]
        for output in outputs:
            by_choice[output.choice].append(output)
        choices = [self._choice(choice_outputs, streamed=False) for choice_outputs in by_choice]
        return {**self._header, "object": self.whole_object, "choices": choices, "usage": self._usage()}

    def chunk(self, output: Output) -> Json:
        """Return the stream's chunk for one token."""
        return {**self._header, "object": self.chunk_object, "choices": [self._choice([output], streamed=True)]}

    def usage_chunk(self) -> Json:
        """Return the chunk that ends a stream with its usage."""
        return {**self._header, "object": self.chunk_object, "choices": [], "usage": self._usage()}

    def _choice(self, outputs: Sequence[Output], *, streamed: bool) -> Json:
        """Format the next outputs of one choice as an entry of `choices`."""
        index = outputs[0].choice
        text = "".join(output.text for output in outputs)
        finish_reason: str | None = outputs[-1].finish_reason
        calls = []
        if self._parsers is not None:
            parser = self._parsers[index]
            text = parser.push(text, last=finish_reason is not None)
            calls = parser.calls
        if calls:
            finish_reason = "tool_calls"
        content = self._content(text, calls, streamed=streamed, first=self._sent_tokens[index] == 0)
        self._sent_tokens[index] += len(outputs)
        logprobs = None
        if self._request.sampling.logprobs is not None:
            logprobs = self._logprobs(index, [output.sample for output in outputs])
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": finish_reason}

    def _usage(self) -> Json:
        prompt_tokens = sum(len(prompt.tokens) for prompt in self._request.prompts)
        completion_tokens = self._sent_tokens.total()
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._request.cached_tokens},
        }

    @abstractmethod
    def _content(self, text: str, calls: list[Json], *, streamed: bool, first: bool) -> Json:
        """Return the fields of a choice that carry its text and tool calls."""

    @abstractmethod
    def _logprobs(self, choice: int, samples: Sequence[Sample]) -> Json:
        """Return the `logprobs` of a choice's next samples."""


class ChatFormatter(ReplyFormatter):
    """Formats a reply of `/v1/chat/completions`."""

    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _content(self, text: str, calls: list[Json], *, streamed: bool, first: bool) -> Json:
        message: Json = {}
        if first:
            message["role"] = "assistant"
        message["content"] = text
        if calls:
            if streamed:
                calls = [{"index": index, **call} for index, call in enumerate(calls)]
            message["content"] = text or None
            message["tool_calls"] = calls
        if streamed:
            return {"delta": message}
        return {"message": message}

    def _logprobs(self, choice: int, samples: Sequence[Sample]) -> Json:
        entries = []
        for sample in samples:
            entry = self._logprob_entry(sample.token, sample.logprob)
            entry["top_logprobs"] = [self._logprob_entry(token, logprob) for token, logprob in sample.alternatives]
            entries.append(entry)
        return {"content": entries}

    def _logprob_entry(self, token: int, logprob: float | None) -> Json:
        data = self._token_bytes[token]
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}


class CompletionFormatter(ReplyFormatter):
    """Formats a reply of `/v1/completions`."""

    id_prefix = "cmpl-"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def _content(self, text: str, calls: list[Json], *, streamed: bool, first: bool) -> Json:
        return {"text": text}

    def _logprobs(self, choice: int, samples: Sequence[Sample]) -> Json:
        offsets = []
        for sample in samples:
            offsets.append(self._sent_characters[choice])
            self._sent_characters[choice] += _count_characters(self._token_bytes[sample.token])
        return {
            "tokens": [self._token_text(sample.token) for sample in samples],
            "token_logprobs": [sample.logprob for sample in samples],
            "top_logprobs": [self._top_logprobs(sample) for sample in samples],
            "text_offset": offsets,
        }

    def _top_logprobs(self, sample: Sample) -> Json:
        """Return the log probabilities of the alternatives and of the sampled token, by their text."""
        logprobs: Json = {self._token_text(token): logprob for token, logprob in sample.alternatives}
        logprobs[self._token_text(sample.token)] = sample.logprob
        return logprobs

    def _token_text(self, token: int) -> str:
        """Return a token's text. It serves as a key, so a part of a character is spelled by its bytes."""
        data = self._token_bytes[token]
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _count_characters(data: bytes) -> int:
    """Count the UTF-8 characters that begin in `data`, which is all bytes but those of the form 10xxxxxx."""
    return sum(1 for byte in data if byte & 0xC0 != 0x80)
