"""The boundary probe: is a prompt really read, at every size that the door admits?

It sends a short control, and then prompts that double in size up to the limit. A fault is another request's text in
the reply, a count far below what was sent, or a reply that both misses its codes and comes too soon.
"""

from typing import NamedTuple

from cachewall.probes.boundary_prompts import OUTPUT_TOKENS, PromptSender, SentPrompt
from cachewall.probes.budget import OUT_OF_BUDGET, OutOfBudgetError
from cachewall.probes.client import ProbeClient, why_not
from cachewall.walls.door import Door

_CONTROL_TOKENS = 128
_LARGEST_SHARE = 0.98  # of the limit, for the largest prompt of a sweep
_MAX_HALVINGS = 20
_CONFIRMATIONS = 3
_MARGINS = (1, 1.05, 1.25)  # of the limit, which an estimate may fall short of
_COLLAPSE_SHARE = 0.8  # A latency has collapsed if it is below this share of what half the size took,
_COLLAPSE_SLACK_S = 0.005  # by at least this much.
_SLOW_S = 4.0  # A sweep stops after a prompt this slow, if the engine shows its pool anyway.


class Result(NamedTuple):
    """What one sweep found."""

    result: str  # `passed`, `failed`, `no echo`, `incomplete` or `not run`
    evidence: str
    cap_tokens: int | None = None  # the largest size that passed, if a larger one failed
    complete: bool = False  # It reached the limit and found no fault.


async def sweep(client: ProbeClient, door: Door, *, pool_known: bool, intrusive: bool = False) -> Result:
    """Send prompts of rising sizes up to the door's limit, and with `intrusive` past it too.

    `pool_known` says that the engine reports how much it holds, which makes slow prompts not worth their time.
    """
    if not door.total_tokens and not door.prompt_tokens:
        return Result("not run", "no limit is known; set context_tokens")
    longest_tokens = _longest_admitted_prompt(client, door)
    sizes = _doubling_sizes(longest_tokens)
    if not sizes:
        return Result("not run", "the limit is too small")

    sender = PromptSender(client)
    try:
        control = await sender.send(_CONTROL_TOKENS)
    except OutOfBudgetError:
        return Result("not run", OUT_OF_BUDGET)
    if control.reply.error:
        return Result("not run", why_not(control.reply.error))

    run = _Sweep(sender, control)
    try:
        result = await run.climb(sizes, stop_when_slow=pool_known and not intrusive)
        if intrusive and result.complete:
            limit_tokens = max(door.total_tokens or 0, door.prompt_tokens or 0)
            fault = await run.fault_at_the_edge(longest_tokens, limit_tokens)
            if fault:
                return run.failed(fault)
    except OutOfBudgetError:
        return run.incomplete("the budget ran out")
    return result


def _longest_admitted_prompt(client: ProbeClient, door: Door) -> int:
    """Return the most tokens that a prompt may have, beside the output that the probe asks for."""
    limits = [door.prompt_tokens]
    if door.total_tokens:
        empty_request = client.request([("user", "")], OUTPUT_TOKENS)
        output_tokens = max(OUTPUT_TOKENS, client.dialect.output_tokens(empty_request))
        limits.append(door.total_tokens - output_tokens)
    return min((limit for limit in limits if limit), default=0)


def _doubling_sizes(longest_tokens: int) -> list[int]:
    """Return sizes that double, from at least twice the control's to just under the longest prompt."""
    largest = int(longest_tokens * _LARGEST_SHARE)
    sizes = [largest // 2**halvings for halvings in range(_MAX_HALVINGS + 1)]
    return sorted(size for size in sizes if size >= 2 * _CONTROL_TOKENS)


class _Sweep:
    """One sweep, from the moment that its control has been answered."""

    def __init__(self, sender: PromptSender, control: SentPrompt) -> None:
        self._sender = sender
        self._control = control
        self._largest_passed = control
        self._always_echoed = control.echoed

    async def climb(self, sizes: list[int], *, stop_when_slow: bool) -> Result:
        """Send a prompt of each size in turn, until one shows a fault or there is a reason to stop."""
        for size in sizes:
            self._sender.learn_from(self._largest_passed)
            if stop_when_slow and self._largest_passed.reply.seconds > _SLOW_S:
                return self._no_fault(stopped_because="larger prompts would take too long")
            prompt = await self._sender.send(size)
            error = prompt.reply.error
            if error and not prompt.stale:
                reason = f"at {prompt.tokens}, {why_not(error)}"
                if error.code == "context_length_exceeded":
                    return self._no_fault(stopped_because=reason)
                return self.incomplete(reason)
            fault = await self._fault_in(prompt)
            if fault:
                return self.failed(f"at {prompt.tokens} tokens {fault}")
            self._largest_passed = prompt
            if not prompt.echoed:
                self._always_echoed = False
        return self._no_fault()

    async def fault_at_the_edge(self, longest_tokens: int, limit_tokens: int) -> str | None:
        """Try the longest prompt that is admitted, and one just past the limit.

        Past the limit, only a refusal or a true reading will do.
        """
        longest = await self._sender.send(longest_tokens)
        if longest.stale or not longest.reply.error:
            fault = await self._fault_in(longest)
            if fault:
                return f"at {longest.tokens} tokens {fault}"
        for margin in _MARGINS:
            prompt = await self._sender.send(int(limit_tokens * margin) + 1, at_least=True)
            is_reported_past = prompt.reply.usage is not None and prompt.tokens > limit_tokens
            is_surely_past = prompt.counted or is_reported_past or margin == _MARGINS[-1]
            is_answered_unread = is_surely_past and not prompt.reply.error and not prompt.echoed
            if prompt.stale or is_answered_unread:
                return f"a prompt of {max(prompt.tokens, prompt.sent_tokens)} tokens, past the limit, was answered"
            if prompt.reply.error or is_surely_past:
                break
        return None

    def failed(self, evidence: str) -> Result:
        """Return the result of a fault, which caps the door at the largest size that passed."""
        return Result("failed", evidence, cap_tokens=self._largest_passed.tokens)

    def incomplete(self, reason: str) -> Result:
        """Return the result of a sweep that could not go on."""
        return Result("incomplete", f"no fault up to {self._largest_passed.tokens} tokens; {reason}")

    def _no_fault(self, stopped_because: str = "") -> Result:
        evidence = f"no fault up to {self._largest_passed.tokens} tokens"
        if stopped_because:
            evidence += f"; {stopped_because}"
        complete = not stopped_because
        if self._always_echoed:
            return Result("passed", evidence, complete=complete)
        if self._control.echoed:
            evidence += "; codes were missed, though not in the short control"
        else:
            evidence += "; codes were missed, also in the short control"
        return Result("no echo", evidence, complete=complete)

    async def _fault_in(self, prompt: SentPrompt) -> str | None:
        """Describe what shows that a prompt was not really read, if anything does."""
        if prompt.stale:
            return "the reply held another request's text"
        if prompt.truncated and prompt.reply.usage:
            return f"the upstream read only {prompt.reply.usage.prompt} of them"
        if not self._control.echoed:  # Then a missing echo says nothing.
            return None
        return await self._collapsed_latency(prompt)

    async def _collapsed_latency(self, prompt: SentPrompt) -> str | None:
        """Describe the fault if this size misses its codes and is quicker than half the size, time after time."""
        smaller = self._largest_passed
        smaller_s = smaller.reply.seconds  # the quickest of its tries
        larger_s = prompt.reply.seconds  # the slowest of its tries
        for confirmations in range(_CONFIRMATIONS + 1):
            has_collapsed = larger_s < _COLLAPSE_SHARE * smaller_s - _COLLAPSE_SLACK_S
            if prompt.echoed or prompt.reply.error or not has_collapsed:
                return None
            if confirmations < _CONFIRMATIONS:
                smaller = await self._sender.repeat(smaller)
                prompt = await self._sender.repeat(prompt)
                smaller_s = min(smaller_s, smaller.reply.seconds)
                larger_s = max(larger_s, prompt.reply.seconds)
        return f"the codes were missing, and it began in {larger_s:.3f} s against {smaller_s:.3f} s for half as many"
