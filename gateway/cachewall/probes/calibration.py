"""The calibration probe: timing cold prompts of rising sizes for the hold's deadlines, and choosing the next size."""

import statistics
import time
from collections import defaultdict
from typing import NamedTuple

from cachewall.probes.client import ProbeClient, ProbeReply, new_partition
from cachewall.probes.prompts import prose
from cachewall.providers.kinds import Kind
from cachewall.state.probe_results import Sample
from cachewall.walls.curve_fitting import LEAST_SAMPLES, fit
from cachewall.walls.door import Door
from cachewall_wire.errors import ApiError

# The sizes to probe, in tokens. The largest hosted one fits a context of 128,000, and is near enough to 200,000 to
# extrapolate.
_HOSTED_SIZES = (256, 1024, 4096, 16384, 49152, 114688)
_ENGINE_SIZES = (16, 64, *_HOSTED_SIZES, 262144, 786432)
_MAX_EMBEDDED_TOKENS = 6000  # where no limit is known
_MIN_TOKENS = 16
_ADDED_TOKENS = 96  # by the canary and the chat template
_OUTPUT_TOKENS = 4

# Where replies come whole, a token's time is found from a second probe of one size that generates more.
_GENERATION_PROBE_SIZE = 256
_MORE_OUTPUT_TOKENS = 32

# How many samples to take of one size.
_FIRST_SAMPLES = LEAST_SAMPLES + 2  # of the smallest size, before any other
_MIN_SAMPLES = 2
_MAX_SAMPLES = 32
_MAX_SAMPLES_OF_LARGE_SIZE = 8
_LARGE_TOKENS = 4096
_SECONDS_PER_SIZE = 15
_TOKEN_SHARE_PER_SIZE = 1 / 20  # of the day's tokens for calibration
_BUDGET_RESERVE = 1.9  # times its size must be left of the budget, since a probe is charged by a high estimate at first

# The trickle renews the samples slowly. A probe that is not quick waits for it, since tenants would feel that one.
_QUICK_ENGINE_S = 12
_QUICK_HOSTED_S = 30
_TRICKLE_TOKEN_SHARE = 1 / 12  # of the day's tokens for calibration
_MIN_PAUSE_S = 60
_PAUSE_FACTOR = 50  # times as long as the probe takes
_DAY_S = 86400

_SamplesBySize = defaultdict[int, list[Sample]]


class CalibrationLimits(NamedTuple):
    """What one route's calibration may take."""

    sizes: list[int]  # in tokens, rising
    daily_tokens: float
    left_tokens: int
    self_hosted: bool


async def take_sample(client: ProbeClient, size: int) -> Sample | ApiError:
    """Time one prompt of about `size` tokens. A fresh partition and a fresh nonce make it cold."""
    request = client.request([("user", prose(size))], _OUTPUT_TOKENS)
    reply = await client.send(request, client.walls(new_partition(), plant=True))
    if reply.error:
        return reply.error
    exact_tokens = size
    token_seconds = 0.0
    if reply.usage is not None:
        exact_tokens = reply.usage.prompt
        if reply.usage.output > 1:
            token_seconds = (reply.end_seconds - reply.seconds) / (reply.usage.output - 1)
    opened_seconds = reply.opened_seconds
    if reply.came_whole and client.dialect.streams:
        opened_seconds = 0  # It does not show that a tenant's stream would open only after the prefill.
        if size == _GENERATION_PROBE_SIZE:
            token_seconds = await _token_seconds_of_whole_replies(client, size, reply)
    return Sample(
        step=size,
        exact_tokens=exact_tokens,
        estimated_tokens=reply.estimated_tokens,
        seconds=reply.seconds,
        at=time.time(),
        dialect=client.dialect.name,
        opened_seconds=opened_seconds,
        token_seconds=token_seconds,
    )


async def _token_seconds_of_whole_replies(client: ProbeClient, size: int, short_reply: ProbeReply) -> float:
    """Return a token's time, from how much longer a longer reply takes. It is 0 if that does not show."""
    request = client.request([("user", prose(size))], _OUTPUT_TOKENS + _MORE_OUTPUT_TOKENS)
    long_reply = await client.send(request, client.walls(new_partition(), plant=True))
    if long_reply.error or long_reply.usage is None or short_reply.usage is None:
        return 0
    more_tokens = long_reply.usage.output - short_reply.usage.output
    if more_tokens < _MORE_OUTPUT_TOKENS / 2:
        return 0
    return max(0, long_reply.end_seconds - short_reply.end_seconds) / more_tokens


def sizes_for(kind: Kind, door: Door, work: str) -> list[int]:
    """Return the usual sizes that fit through the door, and last the largest that does, if that is well beyond them."""
    usual_sizes = _ENGINE_SIZES if kind.self_hosted else _HOSTED_SIZES
    largest = min(_largest_size(door, work), usual_sizes[-1])
    sizes = [size for size in usual_sizes if size <= largest]
    if not sizes or largest > 1.5 * sizes[-1]:
        sizes.append(max(largest, _MIN_TOKENS))
    return sizes


def next_size(samples: list[Sample], limits: CalibrationLimits) -> int | None:
    """Return the size to probe now, if any is due.

    First comes one probe of every size, so that all have a deadline soon; then the rest; then a trickle.
    """
    sizes = [size for size in limits.sizes if size * _BUDGET_RESERVE <= limits.left_tokens]
    if not sizes:
        return None
    by_size = _group_by_size(samples)
    if len(by_size[sizes[0]]) < _FIRST_SAMPLES:
        return sizes[0]
    expected_s = _expected_seconds(sizes, samples)
    size = _size_short_of_samples(expected_s, by_size, limits)
    if size is not None:
        return size
    return _size_due_for_trickle(expected_s, samples, limits)


def newest_samples(samples: list[Sample]) -> list[Sample]:
    """Return the samples to keep, oldest first: the newest few of each size."""
    newest = []
    for size, group in _group_by_size(samples).items():
        newest += group[-_max_samples(size) :]
    return sorted(newest, key=lambda sample: sample.at)


def first_day_tokens(limits: CalibrationLimits) -> int:
    """Estimate what a calibration from nothing takes, on an upstream that is quick."""
    return sum(size * _wanted_samples(size, expected_s=0, samples=[], limits=limits) for size in limits.sizes)


def trickle_tokens(limits: CalibrationLimits) -> int:
    """Return what the trickle takes in a day."""
    return int(limits.daily_tokens * _TRICKLE_TOKEN_SHARE)


def _largest_size(door: Door, work: str) -> int:
    if door.limits:
        return int(0.8 * (min(door.limits) - _ADDED_TOKENS))
    if work != "generation":
        return _MAX_EMBEDDED_TOKENS
    return _HOSTED_SIZES[-1]


def _size_short_of_samples(
    expected_s: dict[int, float], by_size: _SamplesBySize, limits: CalibrationLimits
) -> int | None:
    """Return the quick size that most needs another sample, if any does. The smallest always counts as quick."""
    quick_s = _QUICK_ENGINE_S if limits.self_hosted else _QUICK_HOSTED_S
    smallest = next(iter(expected_s))
    short_sizes = []
    for size, seconds in expected_s.items():
        is_quick = seconds <= quick_s or size == smallest
        if is_quick and len(by_size[size]) < _wanted_samples(size, seconds, by_size[size], limits):
            short_sizes.append(size)

    def rank(size: int) -> tuple[int, int, int]:
        """Give every size its first sample, then its second, and then more in batches of four, small sizes first."""
        count = len(by_size[size])
        return min(count, _MIN_SAMPLES), count // 4, size

    return min(short_sizes, key=rank, default=None)


def _size_due_for_trickle(expected_s: dict[int, float], samples: list[Sample], limits: CalibrationLimits) -> int | None:
    """Return the smallest size whose pause is over, if any. The pauses bound the trickle's time and its tokens."""
    by_size = _group_by_size(samples)
    largest_probed_at = max(sample.at for sample in by_size[max(by_size)])
    for size, seconds in expected_s.items():
        pause_s = max(_MIN_PAUSE_S, _PAUSE_FACTOR * seconds)
        if by_size[size]:
            pause_for_tokens_s = _DAY_S * size / (limits.daily_tokens * _TRICKLE_TOKEN_SHARE)
            due_at = by_size[size][-1].at + len(expected_s) * max(pause_s, pause_for_tokens_s)
        else:
            due_at = largest_probed_at + pause_s
        if time.time() > due_at:
            return size
    return None


def _group_by_size(samples: list[Sample]) -> _SamplesBySize:
    by_size: _SamplesBySize = defaultdict(list)
    for sample in samples:
        by_size[sample.step].append(sample)
    return by_size


def _expected_seconds(sizes: list[int], samples: list[Sample]) -> dict[int, float]:
    """Return how long a probe of each size should take. Beyond what has been probed, it follows a straight line."""
    curve = fit((sample.step, sample.step, sample.seconds) for sample in samples)
    if curve is None:
        return dict.fromkeys(sizes, 0)
    first = curve.points[0]
    last = curve.points[-1]
    seconds_per_token = 0.0
    if first is not last:
        seconds_per_token = (last.seconds - first.seconds) / (last.tokens - first.tokens)
    return {size: curve.cold_seconds(size) + seconds_per_token * max(0, size - last.tokens) for size in sizes}


def _wanted_samples(size: int, expected_s: float, samples: list[Sample], limits: CalibrationLimits) -> int:
    """Return as many samples as a size's share of time and tokens buys: at least two, or three if those disagree."""
    affordable = limits.daily_tokens * _TOKEN_SHARE_PER_SIZE / size
    if expected_s:
        affordable = min(affordable, _SECONDS_PER_SIZE / expected_s)
    needed = _MIN_SAMPLES
    times_s = [sample.seconds for sample in samples]
    if len(times_s) == _MIN_SAMPLES and max(times_s) > 1.25 * statistics.fmean(times_s):
        needed += 1
    return int(min(_max_samples(size), max(needed, affordable)))


def _max_samples(size: int) -> int:
    if size > _LARGE_TOKENS:
        return _MAX_SAMPLES_OF_LARGE_SIZE
    return _MAX_SAMPLES
