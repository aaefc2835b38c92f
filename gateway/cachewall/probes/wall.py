"""The wall probe: does a stranger get a hit on what an owner has sent?"""

import random
from dataclasses import dataclass
from typing import NamedTuple

from cachewall.dialects.shapes import Json
from cachewall.probes.budget import OutOfBudgetError
from cachewall.probes.prompts import prose
from cachewall.probes.sender import Sender, new_partition, why_not
from cachewall.state.facts import Verdict
from cachewall.walls.partition import Partition
from cachewall_wire.errors import ApiError

OWNER_HITS = 10

_MAX_ROUNDS = 24
_GROWTH = (1, 1, 2, 2, 4, 4)  # of the prompt, until the owner first hits
_SLACK_TOKENS = 8  # that two markers or two nonces may share by chance
_MORE_CONTROLS = 4
_VOID_ROUNDS = 3  # in which a connection broke
_REFUSED = (400, 404, 405, 422)


class Result(NamedTuple):
    verdict: Verdict
    evidence: str
    fix: str = ""
    transient: bool = False


@dataclass
class _Trial:
    sender: Sender
    mechanism: str
    shape: str
    fresh_tokens: int = 0  # the most that a prompt which nobody had sent got from the cache
    answered: int = 0

    def request(self, tokens: int) -> Json:
        """An engine may leave the schema or the tools out of its prompt, so there the message is long too."""
        long_message = self.shape == "plain" or self.sender.route.kind.self_hosted
        turns = [("user", prose(tokens if long_message else 16))]
        return self.sender.request(turns, part=None if self.shape == "plain" else (self.shape, prose(tokens)))

    async def cached(self, request: Json, partition: Partition, owner: Partition) -> int:
        walls = self.sender.walls(partition, marker=self.mechanism == "marker")._replace(hints_of=owner)
        answer = await self.sender.send(request, walls, stream=random.random() < 0.5, once=True)
        if answer.error:
            raise answer.error
        self.answered += 1
        return answer.usage.cache_read if answer.usage else 0

    async def fresh(self, request: Json, owner: Partition) -> None:
        self.fresh_tokens = max(self.fresh_tokens, await self.cached(request, owner, owner))

    def is_hit(self, cached_tokens: int) -> bool:
        return cached_tokens > self.fresh_tokens + _SLACK_TOKENS


async def prove(sender: Sender, mechanism: str, shape: str) -> Result:
    trial, kind = _Trial(sender, mechanism, shape), sender.route.kind
    tokens = kind.least_cached_tokens * 9 // 8 + 24
    try:
        if sender.budget.left < OWNER_HITS * (kind.warm_sends + 2) * tokens:
            raise OutOfBudgetError
        return await _rounds(trial, tokens)
    except OutOfBudgetError:
        return Result("inconclusive", "too little is left of today's probe budget", "raise probe_tokens_per_day", True)
    except ApiError as error:
        if error.status in _REFUSED and not trial.answered:
            return Result("not served", why_not(error))
        return Result("inconclusive", why_not(error), "check the replica, its URL and its key", True)


async def _round(trial: _Trial, tokens: int) -> tuple[int, int]:
    """The tokens that the owner and the stranger each got from the cache."""
    request, owner, stranger = trial.request(tokens), new_partition(), new_partition()
    await trial.fresh(request, owner)
    for _ in range(trial.sender.route.kind.warm_sends - 1):
        await trial.cached(request, owner, owner)
    cached = {who: await trial.cached(request, who, owner) for who in random.sample([owner, stranger], 2)}
    for _ in range(_MORE_CONTROLS):  # It may be only the template's own opening.
        if trial.is_hit(cached[stranger]):
            await trial.fresh(trial.request(tokens), new_partition())
    return cached[owner], cached[stranger]


async def _rounds(trial: _Trial, least_tokens: int) -> Result:
    kind, owner_hits, tokens, rounds, void = trial.sender.route.kind, 0, least_tokens, 0, 0
    while owner_hits < OWNER_HITS and rounds < (_MAX_ROUNDS if owner_hits else len(_GROWTH)):
        tokens = tokens if owner_hits else least_tokens * _GROWTH[rounds]
        try:
            owner, stranger = await _round(trial, tokens)
        except ApiError as error:
            if type(error) is not ApiError or (void := void + 1) > _VOID_ROUNDS:
                raise
            continue
        if trial.is_hit(stranger):
            evidence = f"a stranger got {stranger} cached tokens; a fresh prompt gets {trial.fresh_tokens}"
            return Result("broken", evidence, _FIXES[trial.mechanism])
        rounds, owner_hits = rounds + 1, owner_hits + trial.is_hit(owner)
    evidence = f"the owner hit {owner_hits} times in {rounds}, and a stranger never"
    if owner_hits >= OWNER_HITS:
        return Result("proven", evidence)
    return Result(
        "inconclusive", evidence, kind.cache_report or "check that the upstream caches prompts and reports it"
    )


_FIXES = {
    "salt": "upgrade the engine, check `kind`, and look for a proxy that drops the salt; the marker is used meanwhile",
    "marker": "give each tenant an account or an engine of its own; replies are held meanwhile",
}
