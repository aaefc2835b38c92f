"""Keeping a model's reasoning apart from its answer."""

from enum import Enum, auto
from typing import NamedTuple

from cachewall_backend.api.tag_scanner import TagScanner
from cachewall_backend.model.tokenizer import Tokenizer


class ReasoningTags(NamedTuple):
    """The tags around a block of reasoning."""

    opener: str
    closer: str


THINK = ReasoningTags("<think>", "</think>")
_KNOWN_TAGS = (THINK, ReasoningTags("[THINK]", "[/THINK]"))


class ReasoningBlock(NamedTuple):
    """The block of reasoning with which a reply may begin."""

    tags: ReasoningTags
    is_open: bool = False  # The prompt has opened it.
    is_expected: bool = False  # The model is known to reason, and the prompt has not closed the block already.
    is_shown: bool = True


class ReplyText(NamedTuple):
    """A piece of a reply, split into its two kinds of text."""

    reasoning: str
    answer: str


def find_reasoning_block(tokenizer: Tokenizer, prompt: str, prefix: str = "") -> ReasoningBlock:
    """Return the block that may follow a rendered prompt, and the `prefix` of the reply that the client gave."""
    known_tags = _tags_of(tokenizer)
    tags = known_tags or THINK  # Some models reason although none of their files says so.
    prompt_end = prompt.rstrip()
    was_opened = prompt_end.endswith(tags.opener) or prefix.lstrip().startswith(tags.opener)
    if was_opened and tags.closer not in prefix:
        return ReasoningBlock(tags, is_open=True, is_expected=True)
    is_past = bool(prefix) or prompt_end.endswith(tags.closer)
    return ReasoningBlock(tags, is_expected=known_tags is not None and not is_past)


def _tags_of(tokenizer: Tokenizer) -> ReasoningTags | None:
    """Return the tags that a model's template or vocabulary has."""
    source = tokenizer.template.source_for(has_tools=False) if tokenizer.template else ""
    for tags in _KNOWN_TAGS:
        if tags.opener in source or tags.closer in source or tokenizer.ids_of(tags):
            return tags
    return None


class _Place(Enum):
    START = auto()  # An opener may still come.
    REASONING = auto()
    ANSWER = auto()


class ReasoningParser:
    """Splits one choice's text as it comes. Only a block at the start is reasoning, so an answer may quote the tags.

    The white space inside the tags and after the block is dropped. A reply with no block passes unchanged.
    """

    def __init__(self, block: ReasoningBlock) -> None:
        self._block = block
        self._place = _Place.START
        self._leading_spaces: list[str] = []
        self._partial_opener = ""
        self._scanner = TagScanner([block.tags.closer])
        self._drops_spaces = False

    @property
    def is_reasoning(self) -> bool:
        """Whether the text so far ends inside the block."""
        return self._place is _Place.REASONING or (self._place is _Place.START and self._block.is_open)

    def push(self, text: str, *, last: bool) -> ReplyText:
        """Add generated text, and return what is now known to be reasoning or answer."""
        reasoning = ""
        if self._place is _Place.START:
            text = self._read_start(text, last=last)
        if self._place is _Place.REASONING:
            reasoning, text = self._read_reasoning(self._without_leading_spaces(text), last=last)
        answer = self._without_leading_spaces(text)
        return ReplyText(reasoning if self._block.is_shown else "", answer)

    def _read_start(self, text: str, *, last: bool) -> str:
        """Decide whether the reply begins with a block, and then return the text that is still to be read."""
        opener = self._block.tags.opener
        text = self._partial_opener + text
        start = text.lstrip()
        self._leading_spaces.append(text[: len(text) - len(start)])
        if not last and start != opener and opener.startswith(start):
            self._partial_opener = start
            return ""
        if start.startswith(opener) or self._block.is_open:
            self._place = _Place.REASONING
            self._drops_spaces = True
            return start.removeprefix(opener)
        self._place = _Place.ANSWER
        return "".join(self._leading_spaces) + start

    def _read_reasoning(self, text: str, *, last: bool) -> ReplyText:
        reasoning = self._scanner.push(text)
        if self._scanner.rest is not None:
            self._place = _Place.ANSWER
            self._drops_spaces = True
            return ReplyText(reasoning, self._scanner.rest.removeprefix(self._block.tags.closer))
        if last:
            reasoning += self._scanner.held().rstrip()
        return ReplyText(reasoning, "")

    def _without_leading_spaces(self, text: str) -> str:
        if self._drops_spaces:
            text = text.lstrip()
            self._drops_spaces = not text
        return text
