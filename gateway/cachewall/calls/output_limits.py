"""Reading the fields that limit a call's output, and lowering them."""

from msgspec.structs import replace

from cachewall.calls.outbound import WalledCall
from cachewall.dialects.json_values import Json, object_at
from cachewall_wire.large_json.encode import encode_json

# A request may have several, and upstreams differ on which of them counts. The last two are engines' own.
_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict", "max_new_tokens")
# The thinking budgets that must stay below the output's limit, each with the object that holds it.
_BUDGET_FIELDS = (("thinking", "budget_tokens"), ("reasoning", "max_tokens"))
_LEAST_HOSTED_RESPONSES_TOKENS = 16


def largest_limit(call: WalledCall) -> int:
    """Return the most output that any field of the call asks for, or 0 if none says."""
    largest = 0
    for name in _LIMIT_FIELDS:
        if name in call.request:
            largest = max(largest, _tokens_at(call.request, name))
    return largest


def least_limit(call: WalledCall) -> int:
    """Return the lowest that the limit on the call's output can be cut to, if the call is to stay valid."""
    least = max(1, _tokens_at(call.request, "min_tokens"))
    if call.dialect.name == "responses" and not call.route.kind.self_hosted:
        least = max(least, _LEAST_HOSTED_RESPONSES_TOKENS)
    for budget in _thinking_budgets(call).values():
        least = max(least, min(budget, call.route.kind.least_thinking_tokens) + 1)
    return min(least, largest_limit(call))


def with_output_cut(call: WalledCall, most_tokens: int) -> WalledCall:
    """Return the call with no limit on its output above `most_tokens`, which must be `least_limit` or more.

    A thinking budget that no longer fits keeps its share of the output, so that the answer still has room.
    """
    request = dict(call.request)
    for name in _LIMIT_FIELDS:
        if _tokens_at(request, name) > most_tokens:
            request[name] = most_tokens
    for (holder, name), budget in _thinking_budgets(call).items():
        if budget >= most_tokens:
            share = budget * most_tokens // largest_limit(call)
            least = min(budget, call.route.kind.least_thinking_tokens)
            request[holder] = request[holder] | {name: max(share, least)}

    http = replace(call.http, body=encode_json(request | call.partition_fields))
    return replace(call, request=request, http=http, output_tokens=min(call.output_tokens, most_tokens))


def _thinking_budgets(call: WalledCall) -> dict[tuple[str, str], int]:
    """Return the budgets that are below the output's limit. A larger one is for a whole turn, and may stay so."""
    budgets = {}
    for holder, name in _BUDGET_FIELDS:
        budget = _tokens_at(object_at(call.request, holder), name)
        if 0 < budget < largest_limit(call):
            budgets[holder, name] = budget
    return budgets


def _tokens_at(fields: Json, name: str) -> int:
    """Return a number of tokens, or 0 if the field has none. One that the operator allows may hold anything."""
    value = fields.get(name)
    if isinstance(value, int | float):
        return int(value)
    return 0
