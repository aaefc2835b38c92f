"""Turns LiteLLM's limits and budgets into those of one profile."""

from cachewall.config.values import parse_money
from cachewall.dialects.json_values import Json
from cachewall.importers.entries import Entry
from cachewall.importers.litellm_deployments import Deployment, parse_count

_BUDGETS = {"1d": "cost_per_day", "24h": "cost_per_day", "30d": "cost_per_month", "1mo": "cost_per_month"}
_RATES = {"rpm": "requests_per_minute", "tpm": "tokens_per_minute"}


def read_limits(root: Entry, deployments: list[Deployment]) -> Json:
    """Return the limits for each tenant. The defaults of LiteLLM's keys go before the limits of its whole proxy."""
    settings = root.at("litellm_settings")
    of_keys = settings.at("default_key_generate_params")
    limits: Json = {}
    for theirs, ours in _RATES.items():
        limits[ours] = of_keys.at(f"{theirs}_limit").take(parse_count)
        _read_deployment_rates(limits, deployments, theirs, ours)
    at_once = of_keys.at("max_parallel_requests") or root.at("general_settings").at("max_parallel_requests")
    limits["concurrency"] = at_once.take(parse_count)

    has_prices = all("prices" in deployment.model for deployment in deployments)
    _read_budget(limits, of_keys, has_prices=has_prices)
    _read_budget(limits, settings, "is now each tenant's budget, not that of the whole proxy", has_prices=has_prices)
    return {name: value for name, value in limits.items() if value is not None}


def _read_deployment_rates(limits: Json, deployments: list[Deployment], theirs: str, ours: str) -> None:
    """Give each tenant the sum of the deployments' rates, if they all have one. An upstream has no rate here."""
    entries = [each.entry.at("litellm_params").at(theirs) or each.entry.at(theirs) for each in deployments]
    rates = [entry.take(parse_count) for entry in entries]
    is_carried = limits[ours] is None and None not in rates
    if is_carried:
        limits[ours] = sum(filter(None, rates))
    for entry, rate in zip(entries, rates, strict=True):
        if rate and is_carried:
            entry.carry(f"is now part of each tenant's `{ours}`, over all models")
        elif rate:
            entry.leave(f"cachewall limits the rate of a tenant, not of a model; see `limits.{ours}` in a policy")


def _read_budget(limits: Json, section: Entry, difference: str = "", *, has_prices: bool) -> None:
    amount = section.at("max_budget")
    duration = section.at("budget_duration")
    limit = _BUDGETS.get(duration.text)
    if limit is None:
        reason = "cachewall's budgets are for a day or a month: `budget_duration` must be 1d, 30d or 1mo"
    elif not has_prices:
        reason = f"`{limit}` needs `prices` on every model, and LiteLLM's built-in prices are not in this file"
    elif limit in limits:
        reason = f"`{limit}` is taken from `default_key_generate_params`"
    else:
        if (value := amount.take(parse_money)) is not None:
            limits[limit] = value
            amount.carry(difference)
            duration.carry("is now a calendar month in UTC" if duration.text == "30d" else "")
        return
    amount.leave(reason)
    duration.leave(reason)
