"""Running checks one after another, within a budget, until they end or are interrupted."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial

from rich.console import Console
from rich.progress import Progress

from cachewall.audit.accounting import KEY_REFUSED, GaveUpError, Meter
from cachewall.audit.check import Advance, Check
from cachewall.audit.checks.boundary import BoundaryCheck
from cachewall.audit.checks.canary import CanaryCheck
from cachewall.audit.checks.neighbour import NeighbourCheck
from cachewall.audit.checks.signals import SignalsCheck
from cachewall.audit.checks.timing import TimingCheck
from cachewall.audit.client import client_for
from cachewall.audit.outcome import Audit, Outcome, audit_of
from cachewall.audit.plan import Plan, Target
from cachewall.probes.budget import OutOfBudgetError
from cachewall.upstreams.client import UpstreamClient
from cachewall.upstreams.httpx_transport import HttpxTransport
from cachewall.walls.keyring import Keyring

# The cheap ones first, and last those that can trip an engine.
_CHECKS: tuple[type[Check], ...] = (SignalsCheck, NeighbourCheck, TimingCheck, CanaryCheck, BoundaryCheck)
_TWO_TENANT_CHECKS = (NeighbourCheck, TimingCheck)

_OVERHEAD_TOKENS = 256  # for a template, the worked turns and the output
_LEAST_PROMPT_TOKENS = 32
_INTERRUPTED = "it was interrupted"


@dataclass
class AuditRun:
    """Checks that are ready to run."""

    subject: str
    checks: list[Check]
    meter: Meter

    async def audit(self, stop: asyncio.Event) -> Audit:
        """Run the checks. Once `stop` is set, they are judged on what they have gathered."""
        console = Console(stderr=True)
        with Progress(console=console, disable=not console.is_terminal) as progress:
            outcomes = [await self._run_check(check, stop, progress) for check in self.checks]
        return audit_of(self.subject, outcomes, self.meter.used_tokens)

    async def _run_check(self, check: Check, stop: asyncio.Event, progress: Progress) -> Outcome:
        self.meter.begin_check()
        bar = progress.add_task(check.name, total=check.steps)
        stop_reason = await _run_until_stopped(check, stop, partial(progress.advance, bar))
        if stop_reason is None:
            progress.update(bar, total=1, completed=1)
        return self._qualify(check.outcome(), stop_reason)

    def _qualify(self, outcome: Outcome, stop_reason: str | None) -> Outcome:
        """Add the count of calls to an outcome. Short of a leak, it is inconclusive if it failed or was cut short."""
        calls = self.meter.calls
        failures = self.meter.failures
        outcome.figures |= {"calls": calls, "failed_calls": failures.total(), "errors": dict(failures)}

        # The boundary check asks for refusals, and judges its own failures.
        failures_were_expected = outcome.check == "boundary" and outcome.verdict == "no evidence"
        if failures[KEY_REFUSED]:  # With two keys, half of the calls may have gone well.
            summary = f"{failures.total()} of {calls} calls failed: {KEY_REFUSED}"
            failure = "The endpoint refused a key"
        elif failures.total() > calls / 2 and not failures_were_expected:
            commonest_error, _ = failures.most_common(1)[0]
            summary = f"{failures.total()} of {calls} calls failed: {commonest_error}"
            failure = f"Most calls failed: {commonest_error.removesuffix('.')}"
        elif stop_reason:
            summary = f"Not finished: {stop_reason}. Nothing follows from its {calls} calls."
            failure = f"It was cut short: {stop_reason}"
        else:
            return outcome
        if outcome.verdict == "leak":
            return replace(outcome, failure=failure)
        return replace(outcome, verdict="inconclusive", summary=summary, failure=failure)


@asynccontextmanager
async def prepare_audit(
    check_name: str, targets: list[Target], plan: Plan, budget_tokens: int | None = None
) -> AsyncIterator[AuditRun]:
    """Set up one check, or `all`, without spending a token. `targets` has the first tenant's, and perhaps another's."""
    meter = Meter(budget_tokens, api_keys=tuple(target.api_key for target in targets if target.api_key))
    keyring = Keyring(secrets.token_hex(32))
    async with aclosing(UpstreamClient(HttpxTransport(keep_alive=True))) as upstream_client:
        first, *others = [client_for(target, plan, upstream_client, keyring, meter) for target in targets]
        other = next(iter(others), None)
        context_tokens = plan.context_tokens or await first.advertised_tokens()
        if context_tokens:
            plan = _fit_to_context(plan, context_tokens)
        check_classes = _select_checks(check_name, has_second_tenant=other is not None)
        checks = [check_class(plan, first, other) for check_class in check_classes]
        places = dict.fromkeys(f"{target.model} at {target.base_url}" for target in targets)
        yield AuditRun(meter.hide_keys(" and ".join(places)), checks, meter)


def _fit_to_context(plan: Plan, context_tokens: int) -> Plan:
    """Shorten the plan's prompts so that the endpoint takes them."""
    max_prompt_tokens = max(context_tokens // 2, int(0.9 * context_tokens) - _OVERHEAD_TOKENS)
    max_prompt_tokens = max(_LEAST_PROMPT_TOKENS, max_prompt_tokens - plan.public_tokens)
    return replace(plan, context_tokens=context_tokens, prompt_tokens=min(plan.prompt_tokens, max_prompt_tokens))


def _select_checks(name: str, *, has_second_tenant: bool) -> list[type[Check]]:
    if name != "all":
        return [check for check in _CHECKS if check.name == name]
    return [check for check in _CHECKS if has_second_tenant or check not in _TWO_TENANT_CHECKS]


async def _run_until_stopped(check: Check, stop: asyncio.Event, advance: Advance) -> str | None:
    """Run a check, and return why it did not finish, if it did not."""
    if stop.is_set():
        return _INTERRUPTED
    work = asyncio.create_task(check.run(advance))
    stopped = asyncio.create_task(stop.wait())
    await asyncio.wait([work, stopped], return_when=asyncio.FIRST_COMPLETED)
    work.cancel()
    stopped.cancel()
    reason = None
    try:
        await work
    except* asyncio.CancelledError:
        reason = _INTERRUPTED
    except* OutOfBudgetError:
        reason = "the budget ran out"
    except* GaveUpError:
        reason = "too many calls in a row failed"
    return reason
