"""The admit stage: taking a request's share of its tenant's limits, and settling it however the request ends."""

import asyncio
import math

from cachewall.proxy.accounting import ledger_record
from cachewall.proxy.downstream import Downstream
from cachewall.proxy.plan import Plan
from cachewall.proxy.request import ValidatedRequest
from cachewall.state.quota import Refusal, Reservation, rate_headers
from cachewall.state.records import day_of
from cachewall.state.state import State
from cachewall_wire.disconnect import ClientGoneError
from cachewall_wire.errors import ApiError


class Admission:
    """Reserves a request's quota on entry, or raises a 429. On exit it settles the quota and writes the ledger."""

    def __init__(self, state: State, client: Downstream, request: ValidatedRequest, plan: Plan) -> None:
        self._state = state
        self._client = client
        self._request = request
        self._model = plan.call.route.model
        self._reservation = Reservation(
            id=request.log.id,
            tenant=request.policy.tenant,
            limits=request.policy.limits,
            day=day_of(request.log.arrived),
            prompt_tokens=plan.call.estimated_tokens,
            output_tokens=plan.call.output_tokens,
        )

    async def __aenter__(self) -> None:
        if not self._state.ready:
            raise ApiError("upstream_unavailable", "The gateway is not ready.", headers={"retry-after": "1"})
        log = self._request.log
        log.model = self._model
        log.streamed = self._request.streamed
        usage, refusal = await self._state.limiter.admit(self._reservation)
        self._client.reply.headers.update(rate_headers(self._reservation, usage, taken=refusal is None))
        if refusal:
            log.limit = refusal.limit
            raise _limit_error(self._reservation, refusal)

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        status: int | None = 200
        if error:
            self._request.log.outcome = _outcome_of(error)
            status = self._client.reply.status
            if status is None and isinstance(error, ApiError):
                status = error.status
        await self._state.settle(self._reservation, ledger_record(self._client, self._reservation, status))


def _limit_error(reservation: Reservation, refusal: Refusal) -> ApiError:
    headers = {"retry-after": str(max(1, math.ceil(refusal.wait_seconds)))}
    tokens_per_minute = reservation.limits.tokens_per_minute
    if tokens_per_minute and reservation.tokens > tokens_per_minute:  # No wait would help.
        headers["x-should-retry"] = "false"
    return ApiError("rate_limit_exceeded", refusal.message, headers=headers)


def _outcome_of(error: BaseException) -> str:
    if isinstance(error, ApiError):
        return error.code
    if isinstance(error, ClientGoneError):
        return "client_gone"
    if isinstance(error, asyncio.CancelledError):  # by the server, at the end of its drain
        return "upstream_unavailable"
    return "internal_error"
