"""Admitting a request under its tenant's limits, and settling them however the request ends."""

import asyncio
import math
import time
from dataclasses import replace
from typing import Literal

from cachewall.proxy.accounting import ledger_entry
from cachewall.proxy.door import expected_output_tokens
from cachewall.proxy.downstream import Downstream
from cachewall.proxy.plan import Plan
from cachewall.proxy.request import ValidatedRequest
from cachewall.proxy.spend_labels import key_label, read_tags, user_label
from cachewall.state.quota import Charge, QuotaUsage, Refusal, Reservation, check_tokens, rate_headers
from cachewall.state.records import NO_PROMPT_SENT, Attribution, day_of
from cachewall.state.state import State
from cachewall.tenants.authenticator import Caller
from cachewall_wire.disconnect import ClientGoneError
from cachewall_wire.errors import ApiError


class Admission:
    """Counts a request on entry, before its body is read, or raises a 429. On exit it settles the tenant's quota.

    A request that has entered counts as one, whatever is wrong with it. It gets into the ledger only once
    `reserve_tokens` has let it through. Unless it `may_spend`, it is admitted even when a budget is spent.
    One that `checks_budgets` always asks the store what has been spent.
    """

    def __init__(
        self, state: State, client: Downstream, caller: Caller, *, may_spend: bool = True, checks_budgets: bool = False
    ) -> None:
        policy = caller.policy
        limits = policy.limits
        if not may_spend:
            limits = replace(limits, tokens_per_day=None, tokens_per_month=None, cost_per_day=None, cost_per_month=None)
        self._caller = caller
        self._checks_budgets = checks_budgets
        self._user: str | None = None
        self._tags: tuple[str, ...] = ()
        self._state = state
        self._client = client
        self._reservation = Reservation(client.log.id, policy.tenant, limits, day_of(client.log.arrived))
        self._with_tokens: Reservation | None = None  # once `reserve_tokens` has let the request through
        self._usage_before = QuotaUsage()

    async def __aenter__(self) -> "Admission":
        if not self._state.ready:
            raise not_ready()
        checked = await self._state.limiter.admit(self._reservation, needs_fresh_usage=self._checks_budgets)
        self._usage_before = checked.usage
        limits = self._reservation.limits
        request_debt = checked.usage.request_debt
        if not checked.refusal:
            request_debt += 1
        self._show_rate("requests", limits.requests_per_minute, request_debt)
        self._show_rate("tokens", limits.tokens_per_minute, checked.usage.token_debt)
        if checked.refusal:
            raise self._refused(self._reservation, checked.refusal)
        return self

    async def reserve_tokens(self, request: ValidatedRequest, plan: Plan) -> None:
        """Set aside the tokens that a planned call may use, and their cost. Raises `ApiError`."""
        call = plan.call
        request.log.model = call.route.model
        request.log.streamed = request.streamed
        output_tokens = expected_output_tokens(plan)
        self._tags = read_tags(self._client)
        self._user = user_label(self._caller, request.dialect.user(request.fields))
        limits = self._reservation.limits
        prices = request.snapshot.settings.models[call.route.model].prices if limits.counts_cost else None
        units = call.dialect.units(call.request)
        self._client.units = units
        reservation = Reservation(
            self._reservation.id,
            self._reservation.tenant,
            limits,
            self._reservation.day,
            prompt_tokens=call.estimated_tokens,
            output_tokens=output_tokens,
            prices=prices,
            unit_nanos=prices.unit_nanos(*units) if prices and any(units) else 0,
        )
        if (limits.counts_tokens or limits.counts_cost) and reservation.tokens:
            checked = await self._state.limiter.admit_tokens(self._reservation, reservation)
            token_debt = checked.usage.token_debt
            if not checked.refusal:
                token_debt += reservation.tokens
            self._show_rate("tokens", limits.tokens_per_minute, token_debt)
            if checked.refusal:
                raise self._refused(reservation, checked.refusal)
            self._reservation = reservation
        self._with_tokens = reservation

    def check_budgets(self, tokens: int, nanos: int) -> None:
        """Raise a 429 unless the budgets of the day and the month have this much left. Nothing is set aside."""
        limits = replace(self._reservation.limits, tokens_per_minute=None)
        wanted = replace(self._reservation, limits=limits, prompt_tokens=tokens)
        wanted.prompt_nanos = nanos
        if refusal := check_tokens(wanted, self._usage_before, time.time()):
            raise self._refused(wanted, refusal)

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._with_tokens is None:
            await self._state.limiter.settle(self._reservation, Charge())
            return
        client = self._client
        status: int | None = 200
        if error:
            client.log.outcome = _outcome_of(error)
            status = client.reply.status
            if status is None and isinstance(error, ApiError):
                status = error.status
        entry = ledger_entry(client, self._with_tokens, status)
        protection = client.protection if client.protection and client.log.attempts else NO_PROMPT_SENT
        attribution = Attribution(
            key_label(self._caller),
            self._user,
            self._tags,
            protection,
            client.route_key,
            entry.budget_nanos,
            entry.units,
        )
        await self._state.settle(self._reservation, entry.record, attribution)

    def _show_rate(self, unit: Literal["requests", "tokens"], limit: int | None, debt: float) -> None:
        """Tell the client what is left of a limit per minute, if it has that one."""
        if limit:
            self._client.reply.headers.update(rate_headers(unit, limit, debt))

    def _refused(self, reservation: Reservation, refusal: Refusal) -> ApiError:
        """Note which limit has refused the request, and return the error for it."""
        self._client.log.limit = refusal.limit
        headers = {"retry-after": str(max(1, math.ceil(refusal.wait_seconds)))}
        tokens_per_minute = reservation.limits.tokens_per_minute
        if tokens_per_minute and reservation.tokens > tokens_per_minute:  # No wait would help.
            headers["x-should-retry"] = "false"
        return ApiError("rate_limit_exceeded", refusal.message, headers=headers)


def not_ready() -> ApiError:
    """Return the error for a request that comes before the store has been read."""
    return ApiError("upstream_unavailable", "The gateway is not ready.", headers={"retry-after": "1"})


def _outcome_of(error: BaseException) -> str:
    if isinstance(error, ApiError):
        return error.code
    if isinstance(error, ClientGoneError):
        return "client_gone"
    if isinstance(error, asyncio.CancelledError):  # by the server, at the end of its drain
        return "upstream_unavailable"
    return "internal_error"
