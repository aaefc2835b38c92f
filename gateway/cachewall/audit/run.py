"""Running checks one after another, within a budget, until they end or are interrupted."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial

from rich.console import Console
from rich.progress import Progress

from cachewall.audit.caller import GaveUpError, Tally, callers_for
from cachewall.audit.check import Check
from cachewall.audit.checks.boundary import Boundary
from cachewall.audit.checks.canary import Canary
from cachewall.audit.checks.neighbour import Neighbour
from cachewall.audit.checks.signals import Signals
from cachewall.audit.checks.timing import Timing
from cachewall.audit.outcome import Audit, Outcome, audit_of
from cachewall.audit.plan import Plan, Target
from cachewall.probes.budget import OutOfBudgetError
from cachewall.upstreams.client import UpstreamClient
from cachewall.upstreams.transport import Transport

# The cheap ones first, and last those that can trip an engine.
CHECKS: tuple[type[Check], ...] = (Signals, Neighbour, Timing, Canary, Boundary)

_TEMPLATE_ROOM = 256  # tokens, for a template, the worked turns and the output


@dataclass
class Run:
    subject: str
    checks: list[Check]
    tally: Tally

    async def audit(self, stop: asyncio.Event) -> Audit:
        with Progress(console=(console := Console(stderr=True)), disable=not console.is_terminal) as progress:
            outcomes = [await self._outcome(check, stop, progress) for check in self.checks]
        return audit_of(self.subject, outcomes, self.tally.tokens)

    async def _outcome(self, check: Check, stop: asyncio.Event, progress: Progress) -> Outcome:
        self.tally.begin_check()
        bar = progress.add_task(check.name, total=check.steps)
        cut_short = "it was interrupted" if stop.is_set() else await _until(stop, check, partial(progress.advance, bar))
        if not cut_short:
            progress.update(bar, total=1, completed=1)
        outcome, failures = check.outcome(), self.tally.failures
        outcome.figures |= {"calls": self.tally.calls, "failed_calls": failures.total(), "errors": dict(failures)}
        if outcome.verdict == "leak":
            return outcome
        # The boundary check asks for refusals, and judges its own failures.
        if failures.total() > self.tally.calls / 2 and (check.name != "boundary" or outcome.verdict != "no evidence"):
            summary = f"{failures.total()} of {self.tally.calls} calls failed: {failures.most_common(1)[0][0]}"
            return replace(outcome, verdict="inconclusive", summary=summary)
        if cut_short:
            so_far = f" So far: {outcome.summary}" if self.tally.calls else ""
            return replace(
                outcome, verdict="inconclusive", summary=f"Not finished: {cut_short}.{so_far}", cut_short=True
            )
        return outcome


@asynccontextmanager
async def prepared(name: str, targets: list[Target], plan: Plan, most_tokens: int | None = None) -> AsyncIterator[Run]:
    """No token is spent yet. `targets` has the first tenant's, and perhaps the other's."""
    tally = Tally(most_tokens, tuple(target.api_key for target in targets if target.api_key))
    async with aclosing(UpstreamClient(Transport())) as client:
        own, *others = callers_for(targets, client, tally)
        if limit := plan.context_tokens or await own.advertised_tokens():
            room = max(limit // 2, int(0.9 * limit) - _TEMPLATE_ROOM)
            plan = replace(plan, context_tokens=limit, prompt_tokens=min(plan.prompt_tokens, room))
        allowed = [check for check in CHECKS if others or check not in (Neighbour, Timing)]
        chosen = allowed if name == "all" else [check for check in CHECKS if check.name == name]
        places = dict.fromkeys(f"{target.model} at {target.base_url}" for target in targets)
        checks = [check(plan, own, others[0] if others else None) for check in chosen]
        yield Run(tally.without_keys(" and ".join(places)), checks, tally)


async def _until(stop: asyncio.Event, check: Check, advance: partial[None]) -> str | None:
    """Why the check did not finish, if it did not."""
    work, stopped = asyncio.create_task(check.run(advance)), asyncio.create_task(stop.wait())
    await asyncio.wait([work, stopped], return_when=asyncio.FIRST_COMPLETED)
    work.cancel()
    stopped.cancel()
    reason = None
    try:
        await work
    except* asyncio.CancelledError:
        reason = "it was interrupted"
    except* OutOfBudgetError:
        reason = "the budget ran out"
    except* GaveUpError:
        reason = "too many calls in a row failed"
    return reason
