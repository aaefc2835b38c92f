"""The sampling settings that a model's authors recommend, from its generation_config.json."""

import math
from pathlib import Path
from typing import NamedTuple

from cachewall_backend.model.files import read_json


class SamplingDefaults(NamedTuple):
    """The value of each setting for a request that leaves it out."""

    temperature: float = 1.0
    top_k: int = 0  # 0: all
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0


def load_sampling_defaults(folder: Path) -> SamplingDefaults:
    """Read a model's defaults. A value that is missing or out of range counts as the neutral one."""
    settings = read_json(folder, "generation_config.json", required=False)
    neutral = SamplingDefaults()

    def number(name: str, least: float, most: float) -> float:
        value = settings.get(name)
        if isinstance(value, int | float) and math.isfinite(value) and least <= value <= most:
            return float(value)
        return float(getattr(neutral, name))

    is_greedy = settings.get("do_sample") is False
    return SamplingDefaults(
        temperature=0.0 if is_greedy else number("temperature", 0, 100),
        top_k=int(number("top_k", 0, math.inf)),
        top_p=number("top_p", 0, 1),
        min_p=number("min_p", 0, 1),
        repetition_penalty=number("repetition_penalty", 0.01, 100),
    )
