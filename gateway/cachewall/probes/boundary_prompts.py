"""Sending the boundary probe's prompts: filler of a chosen size between two codes, which the model is to repeat."""

import secrets
from typing import NamedTuple

from cachewall.dialects.json_values import Json
from cachewall.probes.client import ProbeClient, ProbeReply, new_partition
from cachewall.probes.prompts import holds, in_groups, prose, repeat_turns
from cachewall.walls.door import is_far_below

OUTPUT_TOKENS = 24

_MAX_RESIZES = 8
_GUESSED_OVERHEAD_TOKENS = 100
_MIN_WORDS_FOR_SLOPE = 200  # between two prompts, before they say how many tokens a word makes
_MIN_TOKENS_PER_WORD = 0.1


class SentPrompt(NamedTuple):
    """One prompt, and the reply to it."""

    words: int  # of filler
    sent_tokens: int  # counted, or estimated from the smaller prompts
    counted: bool
    reply: ProbeReply
    echoed: bool  # The reply holds both codes.
    stale: bool  # The reply holds another request's text.

    @property
    def truncated(self) -> bool:
        """Whether the upstream reports far fewer tokens than were sent."""
        return self.reply.usage is not None and is_far_below(self.reply.usage.prompt, self.sent_tokens)

    @property
    def tokens(self) -> int:
        """The best figure for the prompt's size. The upstream's report is used in place of an estimate."""
        if self.counted or self.truncated or self.reply.usage is None:
            return self.sent_tokens
        return self.reply.usage.prompt


class _Measurement(NamedTuple):
    words: int
    reported_tokens: int


class _Scale(NamedTuple):
    """How words of filler turn into tokens."""

    overhead_tokens: float  # round the filler, of which a template may add many
    tokens_per_word: float

    def words_for(self, tokens: int) -> int:
        return max(1, int((tokens - self.overhead_tokens) / self.tokens_per_word))

    def tokens_for(self, words: int) -> int:
        return round(self.overhead_tokens + words * self.tokens_per_word)


class PromptSender:
    """Sends prompts of chosen sizes, and learns from the upstream's counts how to meet a size."""

    def __init__(self, client: ProbeClient) -> None:
        self._client = client
        self._earlier_codes: list[str] = []
        self._measurements: list[_Measurement] = []

    async def send(self, target_tokens: int, *, at_least: bool = False, words: int | None = None) -> SentPrompt:
        """Send a prompt of about `target_tokens`, and never more unless `at_least`. It tries `words` first."""
        first_code = secrets.token_hex(4)
        last_code = secrets.token_hex(4)
        walls = self._client.walls(new_partition())
        scale = self._scale()
        if words is None:
            words = scale.words_for(target_tokens)

        for _ in range(_MAX_RESIZES):
            request = self._request(first_code, words, last_code)
            size = await self._client.size(request, walls)
            if not size.counted:
                tokens = scale.tokens_for(words)
                break
            tokens = size.high_estimate
            if at_least:
                if tokens >= target_tokens:
                    break
                words = int(words * target_tokens / tokens * 1.01) + 1
            else:
                if tokens <= target_tokens or words == 1:
                    break
                words = max(1, int(words * target_tokens / tokens * 0.99))

        reply = await self._client.send(request, walls)
        echoed = holds(reply.text, first_code) and holds(reply.text, last_code)
        stale = reply.foreign is not None or any(holds(reply.text, code) for code in self._earlier_codes)
        self._earlier_codes += [first_code, last_code]
        return SentPrompt(words, sent_tokens=tokens, counted=size.counted, reply=reply, echoed=echoed, stale=stale)

    async def repeat(self, prompt: SentPrompt) -> SentPrompt:
        """Send fresh text of the same size as an earlier prompt."""
        return await self.send(prompt.tokens, words=prompt.words)

    def learn_from(self, prompt: SentPrompt) -> None:
        """Use the upstream's count of a prompt that passed to size the next ones."""
        if prompt.reply.usage is not None:
            self._measurements.append(_Measurement(prompt.words, prompt.reply.usage.prompt))

    def _request(self, first_code: str, words: int, last_code: str) -> Json:
        *worked_examples, _ = repeat_turns("", "Repeat the codes, without any text between them.\n")
        question = f"Repeat: {in_groups(first_code)}\n({prose(words)})\n{in_groups(last_code)}"
        return self._client.request([*worked_examples, ("user", question)], OUTPUT_TOKENS)

    def _scale(self) -> _Scale:
        """Draw a line through the first and the latest measurement."""
        if not self._measurements:
            return _Scale(_GUESSED_OVERHEAD_TOKENS, tokens_per_word=1)
        first = self._measurements[0]
        latest = self._measurements[-1]
        extra_words = latest.words - first.words
        tokens_per_word = 1.0
        if extra_words > _MIN_WORDS_FOR_SLOPE:
            extra_tokens = latest.reported_tokens - first.reported_tokens
            tokens_per_word = max(_MIN_TOKENS_PER_WORD, extra_tokens / extra_words)
        return _Scale(latest.reported_tokens - latest.words * tokens_per_word, tokens_per_word)
