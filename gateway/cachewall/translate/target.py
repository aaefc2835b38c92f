"""What a translation must know of the upstream that it is for."""

from typing import NamedTuple

from cachewall.dialects.base import Dialect
from cachewall.providers.kinds import Kind
from cachewall.translate.reasoning_seal import ReasoningSeal


class Target(NamedTuple):
    """One model, in one of the dialects that it is served in."""

    dialect: Dialect
    kind: Kind
    model: str  # as the upstream names it
    seal: ReasoningSeal
    allow_fields: tuple[str, ...] = ()
    context_tokens: int | None = None
