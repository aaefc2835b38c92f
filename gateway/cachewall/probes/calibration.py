"""Timing cold prompts of rising sizes, for the hold's deadlines."""

import statistics
import time
from collections import Counter

from cachewall.probes.prompts import prose
from cachewall.probes.sender import Sender, new_partition
from cachewall.state.facts import Sample
from cachewall.walls.door import Door
from cachewall.walls.timing import LEAST_SAMPLES

SAMPLES_PER_SIZE = 8

_KEPT = 64
_LEAST_TOKENS = 64
_MOST_TOKENS_UNBOUNDED = 16384  # where no limit is known
_MIN_TOKENS = 32


def sizes_for(door: Door) -> list[int]:
    """Fourfold from 64, and last the most that the route serves, if that is well beyond."""
    most = int(min(filter(None, door), default=_MOST_TOKENS_UNBOUNDED / 0.8) * 0.8)
    sizes = [size for size in (_LEAST_TOKENS * 4**step for step in range(8)) if size <= most]
    return [*sizes, max(most, _MIN_TOKENS)] if not sizes or most > 1.5 * sizes[-1] else sizes


def next_size(sizes: list[int], samples: list[Sample], affordable_tokens: int) -> int:
    """Enough of each size in turn for a first curve, then the rest; after that, whichever has waited longest."""
    counts = Counter(sample.step for sample in samples)
    within = [
        size for size in sizes if size * 1.5 * max(1, LEAST_SAMPLES - counts[size]) <= affordable_tokens
    ] or sizes[:1]
    if short := [size for size in within if counts[size] < SAMPLES_PER_SIZE]:
        return short[0]
    return min(within, key=lambda size: max(sample.at for sample in samples if sample.step == size))


def is_complete(size: int, samples: list[Sample]) -> bool:
    return sum(sample.step == size for sample in samples) >= SAMPLES_PER_SIZE


def expected_seconds(size: int, samples: list[Sample]) -> float:
    if not (smaller := [sample for sample in samples if sample.step <= size]):
        return 0
    nearest = max(sample.step for sample in smaller)
    return statistics.median(sample.seconds for sample in smaller if sample.step == nearest) * size / nearest


async def sample(sender: Sender, size: int) -> Sample | None:
    """A fresh partition and a fresh nonce make it cold."""
    request = sender.request([("user", prose(size))])
    answer = await sender.send(
        request, sender.walls(new_partition(), marker=sender.dialect.markable)._replace(salt=True)
    )
    if answer.error:
        return None
    exact = answer.usage.prompt if answer.usage else size
    return Sample(size, exact, answer.estimated_tokens, answer.seconds, time.time())


def kept(samples: list[Sample]) -> list[Sample]:
    """The last 64, but never so few of one size that it drops out of the curve."""
    counts, surplus, result = Counter(sample.step for sample in samples), len(samples) - _KEPT, []
    for one in samples:
        if surplus > 0 and counts[one.step] > SAMPLES_PER_SIZE:
            counts[one.step] -= 1
            surplus -= 1
        else:
            result.append(one)
    return result
