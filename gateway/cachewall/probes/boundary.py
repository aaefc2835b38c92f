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
_MARGINS = (1, 1.05, 1.25)  # of the limit, which an estimate may fall short of
_COLLAPSE = 0.8  # of the time that half the size took
_SLOW_S = 4.0  # past which it stops, if the engine shows its pool anyway


class Result(NamedTuple):
    result: str  # `passed`, `failed`, `no echo`, `incomplete` or `not run`
    evidence: str
    cap_tokens: int | None = None
    complete: bool = False


class _Step(NamedTuple):
    words: int
    sent_tokens: int  # counted, or estimated from the smaller steps
    counted: bool
    answer: Answer
    echoed: bool  # both markers
    stale: bool  # It held another request's text.

    @property
    def truncated(self) -> bool:
        return self.answer.usage is not None and is_far_below(self.answer.usage.prompt, self.sent_tokens)

    @property
    def tokens(self) -> int:
        usage = self.answer.usage
        return self.sent_tokens if self.counted or self.truncated or not usage else usage.prompt


@dataclass
class _Run:
    sender: Sender
    markers: list[str] = field(default_factory=list)
    known: list[tuple[int, int]] = field(default_factory=list)  # the words and reported tokens of steps that passed

    async def step(self, target: int, *, at_least: bool = False, words: int | None = None) -> _Step:
        """A prompt of about `target` tokens, and never more unless `at_least`."""
        first, last = secrets.token_hex(4), secrets.token_hex(4)
        walls, (overhead, per_word) = self.sender.walls(new_partition()), self._scale()
        words = words or max(1, int((target - overhead) / per_word))
        for _ in range(8):
            *worked, _ = repeat_turns("", "Repeat the codes, without any text between them.\n")
            turn = ("user", f"Repeat: {in_groups(first)}\n({prose(words)})\n{in_groups(last)}")
            request = self.sender.request([*worked, turn], _OUTPUT_TOKENS)
            size = await self.sender.size(request, walls)
            tokens = size.total if size.counted else round(overhead + words * per_word)
            if not size.counted or (tokens >= target if at_least else tokens <= target or words == 1):
                break
            words = max(1, int(words * target / tokens * (1.01 if at_least else 0.99)) + at_least)
        answer = await self.sender.send(request, walls)
        stale = answer.foreign is not None or any(holds(answer.text, marker) for marker in self.markers)
        self.markers += [first, last]
        return _Step(words, tokens, size.counted, answer, holds(answer.text, first) and holds(answer.text, last), stale)

    def learn(self, step: _Step) -> None:
        if step.answer.usage:
            self.known.append((step.words, step.answer.usage.prompt))

    def _scale(self) -> tuple[float, float]:
        """The tokens round the prose, of which a template may have many, and those for each word."""
        if not self.known:
            return 100, 1
        (few_words, few_tokens), (words, tokens) = self.known[0], self.known[-1]
        per_word = max(0.1, (tokens - few_tokens) / (words - few_words)) if words - few_words > 200 else 1
        return tokens - words * per_word, per_word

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
                before, step = [await self.step(one.tokens, words=one.words) for one in (before, step)]
                smaller_s, larger_s = min(smaller_s, before.answer.seconds), max(larger_s, step.answer.seconds)
        return f"the markers were missing, and it began in {larger_s:.3f} s against {smaller_s:.3f} s for half as many"

    async def fault_at_the_edge(self, admitted: int, limit: int, passed: _Step, control: _Step) -> str | None:
        """At the most that is admitted, and just past the limit, where only a refusal or a true reading will do."""
        edge = await self.step(admitted)
        if (edge.stale or not edge.answer.error) and (fault := await self.fault(edge, passed, control)):
            return f"at {edge.tokens} tokens {fault}"
        for margin in _MARGINS:
            past = await self.step(int(limit * margin) + 1, at_least=True)
            is_past = past.counted or margin == _MARGINS[-1] or (past.answer.usage is not None and past.tokens > limit)
            if past.stale or (is_past and not past.answer.error and not past.echoed):
                return f"a prompt of {max(past.tokens, past.sent_tokens)} tokens, past the limit, was answered"
            if past.answer.error or is_past:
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
            run.learn(passed)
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
