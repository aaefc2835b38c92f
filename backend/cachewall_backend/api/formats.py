"""Formatting the engine's outputs as chat completions and as legacy completions."""

import secrets
import time
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from typing import ClassVar

import msgspec

from cachewall_backend.api.choice_parser import ChoiceParser, ParsedText
from cachewall_backend.api.jobs import PreparedRequest
from cachewall_backend.api.tools import Json
from cachewall_backend.engine.request import Output, Request, Sample
from cachewall_backend.model.tokenizer import Tokenizer


class _OpenChoice:
    """What has been generated so far for one choice of a reply that is not streamed."""

    def __init__(self) -> None:
        self.text = bytearray()
        self._logprob_lists: defaultdict[str, bytearray] = defaultdict(bytearray)  # JSON, with a comma after each entry

    def add(self, text: str, logprobs: Json | None) -> int:
        """Add one token's text and log probabilities, and return their size in bytes."""
        encoded_text = text.encode()
        self.text += encoded_text
        size_bytes = len(encoded_text)
        for key, (entry,) in (logprobs or {}).items():
            encoded_entry = msgspec.json.encode(entry) + b","
            self._logprob_lists[key] += encoded_entry
            size_bytes += len(encoded_entry)
        return size_bytes

    def logprobs(self) -> Json | None:
        """Return the `logprobs` of all the tokens, if they have any."""
        if not self._logprob_lists:
            return None
        return {key: msgspec.Raw(b"[" + entries[:-1] + b"]") for key, entries in self._logprob_lists.items()}


class ReplyFormatter(ABC):
    """Formats one request's reply, whole or chunk by chunk, and counts its usage."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, request: Request, model: str, tokenizer: Tokenizer, prepared: PreparedRequest) -> None:
        reasoning, tools = prepared.reasoning, prepared.tools
        self._prepared = prepared
        self._parsers: defaultdict[int, ChoiceParser] = defaultdict(lambda: ChoiceParser(reasoning, tools))  # by choice
        self._as_function_call = tools is not None and tools.as_function_call
        self._request = request
        self._token_bytes = tokenizer.token_bytes
        self._header = {"id": self.id_prefix + secrets.token_hex(12), "created": int(time.time()), "model": model}
        self._sent_tokens: Counter[int] = Counter()  # by choice
        self._sent_characters: Counter[int] = Counter()  # by choice
        self._finished_choices = 0

        # A reply that is not streamed is encoded as it is generated, so that little is left to do at its end.
        self._open_choices: defaultdict[int, _OpenChoice] = defaultdict(_OpenChoice)
        self._encoded_choices: dict[int, dict[str, msgspec.Raw]] = {}
        self._logprob_sums: defaultdict[int, float] = defaultdict(float)  # by choice

    @property
    def is_complete(self) -> bool:
        """Whether it has been given the last output of every choice."""
        return self._finished_choices == self._request.choices

    def add_to_whole(self, output: Output) -> int:
        """Add a token to a reply that is not streamed, and return about how many bytes that takes."""
        open_choice = self._open_choices[output.choice]
        size_bytes = open_choice.add(self._text_of(output), self._logprobs_if_asked(output))
        self._logprob_sums[output.choice] += output.sample.logprob or 0.0
        if output.finish_reason is not None:
            choice = self._choice(output, open_choice.text.decode(), open_choice.logprobs(), streamed=False)
            encoded = {key: msgspec.Raw(msgspec.json.encode(value)) for key, value in choice.items()}
            self._encoded_choices[output.choice] = encoded
            del self._open_choices[output.choice]
        self._count(output)
        return size_bytes

    def take_whole(self) -> bytes:
        """Return the body of a complete reply that is not streamed, and forget its parts."""
        choices = [
            {**self._encoded_choices[shown], "index": index} for index, shown in enumerate(self._shown_choices())
        ]
        self._encoded_choices.clear()
        whole = {**self._header, "object": self.whole_object, "choices": choices, "usage": self._usage()}
        return msgspec.json.encode(whole)

    def chunk(self, output: Output) -> Json:
        """Return the stream's chunk for one token."""
        choice = self._choice(output, self._text_of(output), self._logprobs_if_asked(output), streamed=True)
        self._count(output)
        return {**self._header, "object": self.chunk_object, "choices": [choice]}

    def usage_chunk(self) -> Json:
        """Return the chunk that ends a stream with its usage."""
        return {**self._header, "object": self.chunk_object, "choices": [], "usage": self._usage()}

    def _text_of(self, output: Output) -> str:
        """Return an output's text. With `echo`, the first of a choice begins with the prompt."""
        if self._prepared.echoes and self._sent_tokens[output.choice] == 0:
            return self._prepared.echoes[output.choice // self._request.n] + output.text
        return output.text

    def _shown_choices(self) -> list[int]:
        """Return the choices that a whole reply has. With `best_of`, those are each prompt's likeliest per token."""
        generated = self._request.n
        shown = []
        for start in range(0, self._request.choices, generated):
            choices = list(range(start, start + generated))
            if self._prepared.shown_choices < generated:
                choices.sort(key=lambda choice: self._logprob_sums[choice] / self._sent_tokens[choice], reverse=True)
            shown += choices[: self._prepared.shown_choices]
        return shown

    def _choice(self, newest: Output, text: str, logprobs: Json | None, *, streamed: bool) -> Json:
        """Format a choice's text, which ends with its newest output, as an entry of `choices`."""
        index = newest.choice
        finish_reason: str | None = newest.finish_reason
        parsed = self._parsers[index].push(text, newest.finish_reason)
        if finish_reason is not None:
            del self._parsers[index]
        if parsed.calls and finish_reason == "stop":
            finish_reason = "function_call" if self._as_function_call else "tool_calls"
        first = not streamed or self._sent_tokens[index] == 0
        content = self._content(parsed, streamed=streamed, first=first)
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": finish_reason}

    def _count(self, output: Output) -> None:
        self._sent_tokens[output.choice] += 1
        if output.finish_reason is not None:
            self._finished_choices += 1

    def _logprobs_if_asked(self, output: Output) -> Json | None:
        if not self._prepared.shows_logprobs:
            return None
        return self._logprobs(output.choice, output.sample)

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
    def _content(self, parsed: ParsedText, *, streamed: bool, first: bool) -> Json:
        """Return the fields of a choice that carry its text, reasoning and tool calls."""

    @abstractmethod
    def _logprobs(self, choice: int, sample: Sample) -> Json:
        """Return the `logprobs` of a choice's next sample. Each value is a list of one entry."""


class ChatFormatter(ReplyFormatter):
    """Formats a reply of `/v1/chat/completions`."""

    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _content(self, parsed: ParsedText, *, streamed: bool, first: bool) -> Json:
        message: Json = {}
        if first:
            message["role"] = "assistant"
        message["content"] = parsed.content
        if parsed.reasoning:
            message["reasoning_content"] = parsed.reasoning
        if parsed.calls:
            message["content"] = parsed.content or None
            if self._as_function_call:
                message["function_call"] = parsed.calls[0]["function"]
            elif streamed:
                message["tool_calls"] = [{"index": index, **call} for index, call in enumerate(parsed.calls)]
            else:
                message["tool_calls"] = parsed.calls
        if streamed:
            return {"delta": message}
        return {"message": message}

    def _logprobs(self, choice: int, sample: Sample) -> Json:
        entry = self._logprob_entry(sample.token, sample.logprob)
        entry["top_logprobs"] = [self._logprob_entry(token, logprob) for token, logprob in sample.alternatives]
        return {"content": [entry]}

    def _logprob_entry(self, token: int, logprob: float | None) -> Json:
        data = self._token_bytes[token]
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}


class CompletionFormatter(ReplyFormatter):
    """Formats a reply of `/v1/completions`."""

    id_prefix = "cmpl-"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def _content(self, parsed: ParsedText, *, streamed: bool, first: bool) -> Json:
        return {"text": parsed.content}

    def _logprobs(self, choice: int, sample: Sample) -> Json:
        offset = self._sent_characters[choice]
        self._sent_characters[choice] += _count_characters(self._token_bytes[sample.token])
        return {
            "tokens": [self._token_text(sample.token)],
            "token_logprobs": [sample.logprob],
            "top_logprobs": [self._top_logprobs(sample)],
            "text_offset": [offset],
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
