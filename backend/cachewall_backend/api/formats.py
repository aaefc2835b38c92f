"""Engine outputs in the shapes of chat completions and of legacy completions."""

import secrets
import time
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from cachewall_backend.api.tools import CallReader
from cachewall_backend.engine.request import Output, Request, Sample
from cachewall_backend.model.tokenizer import Tokenizer

Json = dict[str, Any]


class Format(ABC):
    """Renders one request's reply."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self, request: Request, model: str, tokenizer: Tokenizer, new_reader: Callable[[], CallReader] | None
    ) -> None:
        self._readers: dict[int, CallReader] | None = defaultdict(new_reader) if new_reader else None
        self._request = request
        self._token_bytes = tokenizer.token_bytes
        self._head = {"id": self.id_prefix + secrets.token_hex(12), "created": int(time.time()), "model": model}
        self._sent: Counter[int] = Counter()  # by choice: tokens
        self._offsets: Counter[int] = Counter()  # by choice: characters

    def whole(self, outputs: Sequence[Output]) -> Json:
        by_choice: list[list[Output]] = [[] for _ in range(self._request.choices)]
        for output in outputs:
            by_choice[output.choice].append(output)
        choices = [self._choice(run, streamed=False) for run in by_choice]
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": self._usage()}

    def chunk(self, output: Output) -> Json:
        return {**self._head, "object": self.chunk_object, "choices": [self._choice([output], streamed=True)]}

    def usage_chunk(self) -> Json:
        return {**self._head, "object": self.chunk_object, "choices": [], "usage": self._usage()}

    def _choice(self, run: Sequence[Output], *, streamed: bool) -> Json:
        index = run[0].choice
        text, calls = "".join(output.text for output in run), []
        reason: str | None = run[-1].finish_reason
        if self._readers is not None:
            text, calls = self._readers[index].push(text, last=reason is not None), self._readers[index].calls
            reason = "tool_calls" if calls else reason
        content = self._content(text, calls, streamed=streamed, first=not self._sent[index])
        self._sent[index] += len(run)
        wanted = self._request.sampling.logprobs is not None
        logprobs = self._logprobs(index, [output.sample for output in run]) if wanted else None
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": reason}

    def _usage(self) -> Json:
        prompt = sum(len(prompt.tokens) for prompt in self._request.prompts)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._sent.total(),
            "total_tokens": prompt + self._sent.total(),
            "prompt_tokens_details": {"cached_tokens": self._request.cached_tokens},
        }

    @abstractmethod
    def _content(self, text: str, calls: list[Json], *, streamed: bool, first: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, choice: int, samples: Sequence[Sample]) -> Json: ...


class ChatFormat(Format):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _content(self, text: str, calls: list[Json], *, streamed: bool, first: bool) -> Json:
        message: Json = {"role": "assistant", "content": text} if first else {"content": text}
        if calls:
            numbered = [{"index": index, **call} for index, call in enumerate(calls)]
            message |= {"content": text or None, "tool_calls": numbered if streamed else calls}
        return {"delta" if streamed else "message": message}

    def _logprobs(self, choice: int, samples: Sequence[Sample]) -> Json:
        return {
            "content": [
                {**self._entry(s.token, s.logprob), "top_logprobs": [self._entry(*a) for a in s.alternatives]}
                for s in samples
            ]
        }

    def _entry(self, token: int, logprob: float | None) -> Json:
        data = self._token_bytes[token]
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}


class CompletionFormat(Format):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def _content(self, text: str, calls: list[Json], *, streamed: bool, first: bool) -> Json:
        return {"text": text}

    def _logprobs(self, choice: int, samples: Sequence[Sample]) -> Json:
        offsets = []
        for sample in samples:
            offsets.append(self._offsets[choice])
            self._offsets[choice] += sum(byte & 0xC0 != 0x80 for byte in self._token_bytes[sample.token])
        return {
            "tokens": [self._spell(sample.token) for sample in samples],
            "token_logprobs": [sample.logprob for sample in samples],
            "top_logprobs": [
                {self._spell(token): value for token, value in (*s.alternatives, (s.token, s.logprob))} for s in samples
            ],
            "text_offset": offsets,
        }

    def _spell(self, token: int) -> str:
        """Spellings are keys here, so a part of a character gets a spelling of its own."""
        data = self._token_bytes[token]
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
