"""Timing cold prompts of rising sizes, for the hold's deadlines: which size to probe next, and the probe."""

import statistics
import time
from collections import defaultdict
from typing import NamedTuple

from cachewall.probes.prompts import prose
from cachewall.probes.sender import Sender, new_partition
from cachewall.state.facts import Sample
from cachewall.upstreams.kinds import Kind
from cachewall.walls.curves import LEAST_SAMPLES, fit
from cachewall.walls.door import Door
from cachewall_wire.errors import ApiError

# The largest hosted size fits a context of 128,000 tokens, and is near enough to 200,000 to extrapolate.
_HOSTED_SIZES = (256, 1024, 4096, 16384, 49152, 114688)
_ENGINE_SIZES = (64, *_HOSTED_SIZES, 262144, 786432)
_MOST_EMBEDDED_TOKENS = 6000  # where no limit is known
_MIN_TOKENS = 32
_FIRST_SAMPLES = LEAST_SAMPLES + 2  # of the smallest size, before any other
_FEWEST_SAMPLES, _MOST_SAMPLES = 2, 32  # of one size
_SECONDS_FOR_A_SIZE = 15
_SHARE_FOR_A_SIZE = 1 / 20  # of the tokens for calibration
_TRICKLE_SHARE = 1 / 12  # of them, for a day's trickle
_QUICK_S = {True: 12, False: 30}  # by `self_hosted`. A slower probe waits for the trickle, since tenants would feel it.
_LEAST_PAUSE_S, _DUTY = 60, 50
_RESERVE = 1.9  # times its size must be left of the budget, since a probe is charged by a high estimate at first
_OUTPUT_TOKENS = 4
_DAY_S = 86400


class Means(NamedTuple):
    """What one route's calibration may take."""

    sizes: list[int]
    daily_tokens: float
    left_tokens: int
    self_hosted: bool


def sizes_for(kind: Kind, door: Door, work: str) -> list[int]:
    """Those that the route serves, and last the most that it does, if that is well beyond."""
    steps = _ENGINE_SIZES if kind.self_hosted else _HOSTED_SIZES
    unknown = _MOST_EMBEDDED_TOKENS if work == "embeddings" else _HOSTED_SIZES[-1]
    most = min(int(0.8 * min(filter(None, door))) if any(door) else unknown, steps[-1])
    sizes = [size for size in steps if size <= most]
    return [*sizes, max(most, _MIN_TOKENS)] if not sizes or most > 1.5 * sizes[-1] else sizes


def next_size(samples: list[Sample], means: Means) -> int | None:
    """The size to probe now, if any is due.

    First comes one probe of every size, so that all have a deadline soon; then the rest; then a trickle.
    """
    by_size = _by_size(samples)
    sizes = [size for size in means.sizes if size * _RESERVE <= means.left_tokens]
    if not sizes:
        return None
    if len(by_size[sizes[0]]) < _FIRST_SAMPLES:
        return sizes[0]
    expected = _expected_seconds(sizes, samples)
    quick = [size for size in sizes if expected[size] <= _QUICK_S[means.self_hosted] or size == sizes[0]]
    short = [size for size in quick if len(by_size[size]) < _wanted(size, expected[size], by_size[size], means)]
    if short:
        return min(short, key=lambda size: (min(len(by_size[size]), _FEWEST_SAMPLES), len(by_size[size]) // 4, size))

    largest = max(one.step for one in samples)
    for size in sizes:
        pause_s = max(_LEAST_PAUSE_S, _DUTY * expected[size])
        if by_size[size]:
            for_tokens = _DAY_S * size / (means.daily_tokens * _TRICKLE_SHARE)
            if time.time() > by_size[size][-1].at + len(sizes) * max(pause_s, for_tokens):
                return size
        elif time.time() > max(one.at for one in samples if one.step == largest) + pause_s:
            return size
    return None


def first_day_tokens(means: Means) -> int:
    """About what a calibration from nothing takes, on an upstream that is quick."""
    return sum(size * _wanted(size, 0, [], means) for size in means.sizes)


def trickle_tokens(means: Means) -> int:
    return int(means.daily_tokens * _TRICKLE_SHARE)


async def sample(sender: Sender, size: int) -> Sample | ApiError:
    """A fresh partition and a fresh nonce make it cold."""
    request = sender.request([("user", prose(size))], _OUTPUT_TOKENS)
    answer = await sender.send(request, sender.walls(new_partition(), plant=True))
    if answer.error:
        return answer.error
    exact, output = (answer.usage.prompt, answer.usage.output) if answer.usage else (size, 0)
    token_seconds = (answer.end_seconds - answer.seconds) / (output - 1) if output > 1 else 0
    times = answer.seconds, time.time(), sender.dialect.name, answer.opened_seconds, token_seconds
    return Sample(size, exact, answer.estimated_tokens, *times)


def kept(samples: list[Sample]) -> list[Sample]:
    """The newest of each size."""
    newest = [one for size, group in _by_size(samples).items() for one in group[-_most_samples(size) :]]
    return sorted(newest, key=lambda one: one.at)


def _by_size(samples: list[Sample]) -> dict[int, list[Sample]]:
    by_size = defaultdict(list)
    for one in samples:
        by_size[one.step].append(one)
    return by_size


def _expected_seconds(sizes: list[int], samples: list[Sample]) -> dict[int, float]:
    """Beyond what has been probed, from a fixed part and a slope."""
    curve = fit((one.step, one.step, one.seconds) for one in samples)
    if curve is None:
        return dict.fromkeys(sizes, 0)
    first, last = curve.points[0], curve.points[-1]
    slope = (last.seconds - first.seconds) / (last.tokens - first.tokens) if first is not last else 0
    return {size: curve.cold_seconds(size) + slope * max(0, size - last.tokens) for size in sizes}


def _wanted(size: int, expected_s: float, samples: list[Sample], means: Means) -> int:
    """As many as a size's share of time and tokens buys; and a third where two disagree."""
    by_time = _SECONDS_FOR_A_SIZE / expected_s if expected_s else _MOST_SAMPLES
    by_tokens = means.daily_tokens * _SHARE_FOR_A_SIZE / size
    times = [one.seconds for one in samples]
    disagree = len(times) == _FEWEST_SAMPLES and max(times) > 1.25 * statistics.fmean(times)
    return int(min(_most_samples(size), max(_FEWEST_SAMPLES + disagree, min(by_time, by_tokens))))


def _most_samples(size: int) -> int:
    return _MOST_SAMPLES if size <= 4096 else _MOST_SAMPLES // 4
