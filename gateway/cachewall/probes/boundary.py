"""The boundary probe: is a prompt really read, at every size that the door admits?"""

import secrets
from dataclasses import dataclass, field
from typing import NamedTuple

from cachewall.probes.budget import OutOfBudgetError
from cachewall.probes.prompts import holds, in_groups, prose, repeat_turns
from cachewall.probes.sender import Answer, Sender, new_partition, why_not
from cachewall.walls.door import Door, is_far_below

_CONTROL_TOKENS = 128
_OUTPUT_TOKENS = 24
_CONFIRMATIONS = 3
_COLLAPSE = 0.8  # of the time that half the size took
_SLOW_S = 4.0  # past which it stops, if the engine shows its pool anyway


class Result(NamedTuple):
    result: str  # `passed`, `failed`, `no echo`, `incomplete` or `not run`
    evidence: str
    cap_tokens: int | None = None
    complete: bool = False


class _Step(NamedTuple):
    tokens: int
    answer: Answer
    echoed: bool  # both markers
    stale: bool  # It held another request's text.

    @property
    def truncated(self) -> bool:
        return self.answer.usage is not None and is_far_below(self.answer.usage.prompt, self.tokens)


@dataclass
class _Run:
    sender: Sender
    markers: list[str] = field(default_factory=list)
    tokens_per_word: float = 1

    async def step(self, target: int, *, at_least: bool = False) -> _Step:
        """A prompt of about `target` tokens, and never more unless `at_least`."""
        first, last = secrets.token_hex(4), secrets.token_hex(4)
        walls, words = self.sender.walls(new_partition()), max(1, int((target - 100) / self.tokens_per_word))
        for _ in range(8):
            *worked, _ = repeat_turns("", "Repeat the codes, without any text between them.\n")
            turn = ("user", f"Repeat: {in_groups(first)}\n({prose(words)})\n{in_groups(last)}")
            request = self.sender.request([*worked, turn], _OUTPUT_TOKENS)
            size = await self.sender.size(request, walls)
            tokens = size.total if size.counted else round(words * self.tokens_per_word) + 100
            if not size.counted or (tokens >= target if at_least else tokens <= target or words == 1):
                break
            words = max(1, int(words * target / tokens * (1.01 if at_least else 0.99)) + at_least)
        answer = await self.sender.send(request, walls)
        stale = answer.foreign is not None or any(holds(answer.text, marker) for marker in self.markers)
        self.markers += [first, last]
        step = _Step(tokens, answer, holds(answer.text, first) and holds(answer.text, last), stale)
        if answer.usage and not step.truncated and words > 200:
            self.tokens_per_word = max(0.1, (answer.usage.prompt - 90) / words)
        return step._replace(
            tokens=tokens if size.counted or step.truncated or not answer.usage else answer.usage.prompt
        )

    async def fault(self, step: _Step, before: _Step, control: _Step) -> str | None:
        """A missing echo says something only if the control had one, and the latency collapses every time."""
        if step.stale:
            return "the reply held another request's text"
        if step.truncated and step.answer.usage:
            return f"the upstream read only {step.answer.usage.prompt} of them"
        if not control.echoed:
            return None
        smaller_s, larger_s = before.answer.seconds, step.answer.seconds
        for confirmed in range(_CONFIRMATIONS + 1):
            if step.echoed or step.answer.error or larger_s >= _COLLAPSE * smaller_s - 0.005:
                return None
            if confirmed < _CONFIRMATIONS:
                before, step = await self.step(before.tokens), await self.step(step.tokens)
                smaller_s, larger_s = min(smaller_s, before.answer.seconds), max(larger_s, step.answer.seconds)
        return f"the markers were missing, and it began in {larger_s:.3f} s against {smaller_s:.3f} s for half as many"

    async def fault_at_the_edge(self, admitted: int, limit: int, passed: _Step, control: _Step) -> str | None:
        """At the most that is admitted, and just past the limit, where only a refusal or a true reading will do."""
        edge = await self.step(admitted)
        if (edge.stale or not edge.answer.error) and (fault := await self.fault(edge, passed, control)):
            return f"at {edge.tokens} tokens {fault}"
        for margin in (1, 1.02, 1.1):  # An estimate may fall short of the limit.
            past = await self.step(int(limit * margin) + 1, at_least=True)
            if past.stale or (not past.answer.error and not past.echoed and past.tokens > limit):
                return f"a prompt of {past.tokens} tokens, past the limit, was answered"
            if past.answer.error or past.tokens > limit:
                break
        return None


async def sweep(sender: Sender, door: Door, *, pool_known: bool, intrusive: bool = False) -> Result:
    if not any(door):
        return Result("not run", "no limit is known; set context_tokens")
    output = max(_OUTPUT_TOKENS, sender.dialect.output_tokens(sender.request([("user", "")], _OUTPUT_TOKENS)))
    limit = min(filter(None, (door.total_tokens and door.total_tokens - output, door.prompt_tokens)), default=0)
    sizes = [
        size
        for size in (int(limit * 0.98) >> halvings for halvings in range(20, -1, -1))
        if size >= 2 * _CONTROL_TOKENS
    ]
    if not sizes:
        return Result("not run", "the limit is too small")
    run, note, passed = _Run(sender), "", None
    try:
        passed = control = await run.step(_CONTROL_TOKENS)
        if control.answer.error:
            return Result("not run", why_not(control.answer.error))
        echoes = control.echoed
        for size in sizes:
            if pool_known and passed.answer.seconds > _SLOW_S and not intrusive:
                note = "; larger prompts would take too long"
                break
            step = await run.step(size)
            if step.answer.error and not step.stale:
                note = f"; at {step.tokens}, {why_not(step.answer.error)}"
                if step.answer.error.code != "context_length_exceeded":
                    return Result("incomplete", f"no fault up to {passed.tokens} tokens{note}")
                break
            if fault := await run.fault(step, passed, control):
                return Result("failed", f"at {step.tokens} tokens {fault}", passed.tokens)
            passed, echoes = step, echoes and step.echoed
        if (
            intrusive
            and not note
            and (fault := await run.fault_at_the_edge(limit, max(filter(None, door)), passed, control))
        ):
            return Result("failed", fault, passed.tokens)
    except OutOfBudgetError:
        if passed is None:
            return Result("not run", "too little is left of today's probe budget")
        return Result("incomplete", f"no fault up to {passed.tokens} tokens; the budget ran out")
    evidence = f"no fault up to {passed.tokens} tokens{note}"
    if echoes:
        return Result("passed", evidence, complete=not note)
    return Result(
        "no echo",
        f"{evidence}; markers were missed, {'though not' if control.echoed else 'also'} in the short control",
        complete=not note,
    )
