"""The frequencies of rotary position embeddings (RoPE), with each way of stretching them for a longer context."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from cachewall_backend.errors import StartupError

Raw = Mapping[str, Any]

_TYPES = ("default", "linear", "llama3", "yarn", "longrope")
_SHARED_KEYS = ("rope_theta", "partial_rotary_factor")  # These may be at the top level of config.json.


@dataclass(frozen=True, eq=False)
class Rope:
    """How each pair of a head's values is rotated. A pair that is not has the frequency 0 and the amplitude 1."""

    frequencies: tuple[float, ...]
    long_frequencies: tuple[float, ...]  # for a sequence of more than `long_after_tokens`
    amplitudes: tuple[float, ...]
    long_after_tokens: int | None = None
    stretched_positions: int = 0  # the context that the stretching is for, if it says

    @property
    def rotated_pairs(self) -> int:
        """How many of the pairs are rotated. They come first."""
        return sum(frequency != 0 for frequency in self.frequencies)

    def without_rotation(self) -> "Rope":
        """Return the rope of a layer that has no positions."""
        zeros = (0.0,) * len(self.frequencies)
        return replace(self, frequencies=zeros, long_frequencies=zeros, amplitudes=(1.0,) * len(zeros))


def rope_settings(raw: Raw) -> dict[str, Any]:
    """Gather RoPE's settings, under whichever of their names a config.json has them."""
    settings = {key: raw[key] for key in _SHARED_KEYS if raw.get(key) is not None}
    settings |= raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    original = raw.get("original_max_position_embeddings") or settings.get("original_max_position_embeddings")
    settings["original_max_position_embeddings"] = original or raw["max_position_embeddings"]
    settings["max_position_embeddings"] = raw["max_position_embeddings"]
    settings.setdefault("rope_type", settings.get("type", "default"))
    return settings


def read_rope(settings: Raw, head_dim: int) -> Rope:
    """Work a rope out from `rope_settings`. Raises `StartupError` for a type that is not supported."""
    rope_type = settings["rope_type"]
    if rope_type not in _TYPES:
        raise StartupError(f"this model has rope_type = {rope_type!r}; supported: {', '.join(_TYPES)}")
    rotated = int(head_dim * settings.get("partial_rotary_factor", 1))
    if rotated % 2 or not 0 < rotated <= head_dim:
        raise ValueError("partial_rotary_factor must leave an even number of a head's values")
    theta = settings.get("rope_theta", 10000)
    plain = [theta ** (-index / rotated) for index in range(0, rotated, 2)]
    original = settings["original_max_position_embeddings"]
    factor = settings.get("factor") or settings["max_position_embeddings"] / original

    if rope_type == "longrope":
        short, long = (
            [f / divisor for f, divisor in zip(plain, settings[key], strict=True)]
            for key in ("short_factor", "long_factor")
        )
        amplitude = math.sqrt(1 + math.log(max(1, factor)) / math.log(original))
        return _padded(short, long, settings.get("attention_factor") or amplitude, head_dim, long_after_tokens=original)

    if rope_type == "default":
        return _padded(plain, plain, 1, head_dim)
    # Each of the others slows a wave by `factor`, but for a share of it that is kept.
    kept_shares = [0.0] * len(plain)
    if rope_type == "llama3":
        low, high = settings["low_freq_factor"], settings["high_freq_factor"]
        kept_shares = [_ramp(original * frequency / math.tau, low, high) for frequency in plain]
    elif rope_type == "yarn":
        low, high = _yarn_range(settings, rotated, theta)
        kept_shares = [1 - _ramp(pair, low, high) for pair in range(len(plain))]
    slowed = [frequency * (kept + (1 - kept) / factor) for frequency, kept in zip(plain, kept_shares, strict=True)]
    if rope_type == "yarn":
        rope = _padded(slowed, slowed, _yarn_amplitude(settings, factor), head_dim)
        return replace(rope, stretched_positions=int(original * factor))
    return _padded(slowed, slowed, 1, head_dim)


def _padded(
    short: list[float], long: list[float], amplitude: float, head_dim: int, long_after_tokens: int | None = None
) -> Rope:
    still = head_dim // 2 - len(short)
    amplitudes = (amplitude,) * len(short) + (1.0,) * still
    return Rope((*short, *[0.0] * still), (*long, *[0.0] * still), amplitudes, long_after_tokens)


def _ramp(value: float, low: float, high: float) -> float:
    """Rise from 0 at `low` to 1 at `high`."""
    return min(1, max(0, (value - low) / ((high - low) or 0.001)))


def _yarn_range(settings: Raw, rotated: int, theta: float) -> tuple[float, float]:
    """Return the pairs that turn `beta_fast` and `beta_slow` times within the original context."""

    def pair_with(turns: float) -> float:
        return rotated / 2 * math.log(settings["original_max_position_embeddings"] / (turns * math.tau), theta)

    low, high = pair_with(settings.get("beta_fast") or 32), pair_with(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    return max(low, 0), min(high, rotated - 1)


def _yarn_amplitude(settings: Raw, factor: float) -> float:
    def growth(slope: float) -> float:
        return 1 + 0.1 * slope * math.log(max(1, factor))

    if settings.get("attention_factor") is not None:
        return float(settings["attention_factor"])
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        return growth(settings["mscale"]) / growth(settings["mscale_all_dim"])
    return growth(1)
