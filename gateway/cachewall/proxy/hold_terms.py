"""Working out how long, and by what rule, one request's reply is held."""

from enum import Enum, auto
from typing import NamedTuple

from cachewall.calls.outbound import WalledCall
from cachewall.calls.size import PromptSize
from cachewall.dialects.base import GenerationOptions
from cachewall.walls.curves import Curve
from cachewall.walls.door import Door

_TOKENS_PER_PROMPT = 16  # for the overhead of each further prompt in a list


class Gather(Enum):
    """Whether a reply is kept until its end.

    As a rule, the first token shows when the prefill ended. Where generation may come first or overlap with the
    prefill, the hold waits for the reply's end instead, and takes a fixed time for each token off that.
    """

    NEVER = auto()
    UNLESS_REASONING_SHOWS = auto()
    ALWAYS = auto()


class HoldTerms(NamedTuple):
    """A reply's deadline in seconds, and how the end of its prefill is found."""

    deadline: float
    stop_string_seconds: float = 0  # more, for the text that the engine keeps back while a stop string may be forming
    token_seconds: float = 0  # no less than the upstream takes to generate a token
    gather: Gather = Gather.NEVER
    sequential_choices: bool = (
        False  # Its choices have different prompts, and an engine may generate one after another.
    )
    first_event_after_prefill: bool = False  # Even the stream's first event comes only after the prefill.
    releases_whole_stream: bool = False  # The whole stream leaves when its last event is due.


def terms_for(call: WalledCall, size: PromptSize, door: Door, curve: Curve, *, proven: bool) -> HoldTerms:
    """Return the terms on which a call's reply is held. They depend only on what its tenant knows already."""
    dialect = call.dialect
    options = dialect.generation_options(call.request)
    terms = HoldTerms(
        deadline=_deadline(call, options, size, door, curve),
        token_seconds=curve.token_seconds,
        releases_whole_stream=options.stores and not proven,
    )

    generates_unstreamed = dialect.work == "generation" and not call.request.get("stream")
    if options.prompts * options.choices > 1 or generates_unstreamed:
        return terms._replace(gather=Gather.ALWAYS, sequential_choices=options.prompts > 1)

    kept_back_tokens = max(0, options.stop_bytes - 1)
    if call.output_tokens:
        kept_back_tokens = min(kept_back_tokens, call.output_tokens)
    terms = terms._replace(stop_string_seconds=kept_back_tokens * curve.token_seconds)
    if options.may_reason_unseen and not proven:
        return terms._replace(gather=Gather.UNLESS_REASONING_SHOWS)
    return terms._replace(first_event_after_prefill=curve.opens_late_on == dialect.name)


def _deadline(call: WalledCall, options: GenerationOptions, size: PromptSize, door: Door, curve: Curve) -> float:
    """Return the time by which the call's prefill would have ended with nothing cached."""
    tokens = size.hold_tokens
    if call.dialect.markable and door.limits:  # An upper bound on its media may be more than the upstream takes.
        tokens = min(tokens, max(size.best_estimate, size.high_estimate, *door.limits))
    tokens += _TOKENS_PER_PROMPT * (options.prompts - 1)
    deadline = curve.deadline(tokens)
    if options.choices > 1:  # Each may have a prefill of its own.
        return min(curve.deadline(tokens * options.choices), deadline * options.choices)
    return deadline
