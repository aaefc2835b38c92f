"""Working out how long, and by what rule, one request's reply is held."""

from typing import Literal, NamedTuple

from cachewall.dialects.base import Dialect
from cachewall.proxy.measure import Size
from cachewall.proxy.outbound import Outbound
from cachewall.walls.curves import Curve
from cachewall.walls.door import Door

_TOKENS_PER_PROMPT = 16  # for the overhead of each further prompt in a list


class HoldTerms(NamedTuple):
    """How the end of a request's prefill is found.

    As a rule it is the first token. Where generation may come first or overlap with it, the reply is `gathered`: kept
    until its end, from which a fixed time for each token is taken off.
    """

    deadline: float
    stop_seconds: float = 0  # more, for the text that the engine keeps back while a stop string may be forming
    token_seconds: float = 0
    gathered: Literal["no", "unless its reasoning shows", "yes"] = "no"
    in_turn: bool = False  # Its choices have different prompts, and an engine may generate one after another.
    opens_late: bool = False  # Even the stream's first event comes only after the prefill.
    at_once: bool = False  # The whole stream leaves when its last event is due.


def terms_for(dialect: Dialect, outbound: Outbound, size: Size, door: Door, curve: Curve, *, proven: bool) -> HoldTerms:
    pacing = dialect.pacing(outbound.request)
    tokens = size.most
    if dialect.markable and any(door):  # An upper bound on its media may be more than the upstream takes.
        tokens = min(tokens, max(size.likely, *filter(None, door)))
    tokens += _TOKENS_PER_PROMPT * (pacing.prompts - 1)
    deadline = curve.deadline(tokens)
    if pacing.choices > 1:  # Each may have a prefill of its own.
        deadline = min(curve.deadline(tokens * pacing.choices), deadline * pacing.choices)
    terms = HoldTerms(deadline, token_seconds=curve.token_seconds, at_once=pacing.stores and not proven)

    generates_unstreamed = dialect.work == "generation" and not dialect.streams
    if pacing.prompts * pacing.choices > 1 or generates_unstreamed:
        return terms._replace(gathered="yes", in_turn=pacing.prompts > 1)
    kept_back = max(0, min(pacing.stop_bytes - 1, outbound.output_tokens or pacing.stop_bytes))
    terms = terms._replace(stop_seconds=kept_back * curve.token_seconds, opens_late=curve.opens_late_on == dialect.name)
    if pacing.may_reason_unseen and not proven:
        return terms._replace(gathered="unless its reasoning shows", opens_late=False)
    return terms
