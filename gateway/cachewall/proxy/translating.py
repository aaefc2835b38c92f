"""The translate stage: putting a request in a dialect that its model is served in, before any wall acts on it."""

from functools import partial

from cachewall.dialects.base import Dialect
from cachewall.proxy.request import ValidatedRequest
from cachewall.sharing.resources import Use
from cachewall.translate.reasoning_seal import ReasoningSeal
from cachewall.translate.target import Target
from cachewall.translate.translation import Translation, dialects_to_try, translate, with_own_reasoning
from cachewall.upstreams.routes import Route
from cachewall_wire.errors import invalid

TRANSLATED_HEADER = "x-cachewall-translated"

_COPIES = 2  # of a request's fields: one as it is checked, and one as it is written
_LONG_TRANSLATION_BYTES = 64 * 1024  # A string in it may hold JSON, which a translation decodes.


async def translate_for(request: ValidatedRequest, route: Route) -> Translation | None:
    """Return the request as this route must be sent it, or None if that is as it came. Raises `ApiError`."""
    dialect = request.dialect
    if dialect.name not in route.kind.dialects:
        targets = [_target(request, route, other) for other in dialects_to_try(dialect, route.kind)]
        if not targets:
            raise invalid(f"The model {route.model} is not served on this route.", "model")
        work = partial(translate, dialect, request.fields, targets)
    elif dialect.markable and _may_have_others_turns(request, route):
        is_first_model = route.account == request.route.account
        work = partial(
            with_own_reasoning, request.fields, _target(request, route, dialect), is_first_model=is_first_model
        )
    else:
        return None
    request.resources.add_memory(Use.CALL, _COPIES * request.memory_bytes)
    return await request.resources.run(work, is_long=is_long_to_translate(request))


def is_long_to_translate(request: ValidatedRequest) -> bool:
    """Whether translating a request, or rebuilding its translation, is long work."""
    return request.is_large or request.size_bytes > _LONG_TRANSLATION_BYTES


def _may_have_others_turns(request: ValidatedRequest, route: Route) -> bool:
    """Whether another upstream may have made some of the conversation, in a way that this one would refuse."""
    if request.has_sealed_reasoning or route.account != request.route.account:
        return True
    has_fallbacks = bool(request.snapshot.settings.models[route.model].fallbacks)
    return has_fallbacks and request.dialect.name == "messages" and "thinking" in request.fields


def _target(request: ValidatedRequest, route: Route, dialect: Dialect) -> Target:
    seal = ReasoningSeal(request.snapshot.keyring, request.policy.identity, route.account)
    return Target(dialect, route.kind, route.upstream_model, seal, route.upstream.allow_fields, route.context_tokens)
