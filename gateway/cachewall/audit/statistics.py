"""The tests, by SciPy."""

import math
import statistics
import warnings
from itertools import groupby
from typing import NamedTuple

from scipy import stats

from cachewall.audit.outcome import Samples


class Comparison(NamedTuple):
    hits: int
    misses: int
    median_hit: float
    median_miss: float
    ks_statistic: float  # Kolmogorov-Smirnov, one-sided: are hits quicker?
    p_value: float
    two_sided_p_value: float
    auc: float  # the chance that a hit is the quicker of a pair
    average_precision: float  # of calling the quickest samples hits


def compare(samples: Samples) -> Comparison:
    hits, misses = samples
    with warnings.catch_warnings(action="ignore"):  # SciPy says when it falls back on the asymptotic formula.
        one_sided, two_sided = (stats.ks_2samp(hits, misses, alternative=side) for side in ("greater", "two-sided"))
        auc = stats.mannwhitneyu(misses, hits, method="asymptotic").statistic / len(hits) / len(misses)
    figures = *map(statistics.median, samples), one_sided.statistic, one_sided.pvalue, two_sided.pvalue, auc
    return Comparison._make((len(hits), len(misses), *map(float, figures), _average_precision(samples)))


def least_p_value(hits: int, misses: int) -> float:
    """What the one-sided test gives if every hit is quicker than every miss."""
    return 1 / math.comb(min(hits, 200) + min(misses, 200), min(hits, 200))


def fisher(hits: int, control_hits: int, trials: int) -> float:
    table = [[hits, trials - hits], [control_hits, trials - control_hits]]
    return float(stats.fisher_exact(table, alternative="greater").pvalue)


def _average_precision(samples: Samples) -> float:
    ranked = sorted((value, kind is samples.hits) for kind in samples for value in kind)
    seen, found, total = 0, 0, 0.0
    for _, tied in groupby(ranked, lambda sample: sample[0]):
        kinds = [is_hit for _, is_hit in tied]
        seen, found = seen + len(kinds), found + sum(kinds)
        total += sum(kinds) * found / seen
    return total / len(samples.hits)
