"""The audit's statistical tests, by SciPy."""

import math
import statistics
import warnings
from collections import Counter
from typing import NamedTuple

from scipy import stats

from cachewall.audit.outcome import Samples

_AMPLE_SAMPLES = 200  # With this many on each side, any significance level that can be asked for is in reach.


class Comparison(NamedTuple):
    """How the times of hits differ from those of misses. The fields go into the JSON under these names."""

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
    """Test whether hits are quicker than misses."""
    hits, misses = samples
    with warnings.catch_warnings(action="ignore"):  # SciPy says when it falls back on the asymptotic formula.
        one_sided = stats.ks_2samp(hits, misses, alternative="greater")
        two_sided = stats.ks_2samp(hits, misses, alternative="two-sided")
        pairs_won_by_hits = stats.mannwhitneyu(misses, hits, method="asymptotic").statistic
    return Comparison(
        hits=len(hits),
        misses=len(misses),
        median_hit=float(statistics.median(hits)),
        median_miss=float(statistics.median(misses)),
        ks_statistic=float(one_sided.statistic),
        p_value=float(one_sided.pvalue),
        two_sided_p_value=float(two_sided.pvalue),
        auc=float(pairs_won_by_hits / len(hits) / len(misses)),
        average_precision=_average_precision(samples),
    )


def least_p_value(hits: int, misses: int) -> float:
    """Return what the one-sided test gives if every hit is quicker than every miss."""
    hits = min(hits, _AMPLE_SAMPLES)
    misses = min(misses, _AMPLE_SAMPLES)
    return 1 / math.comb(hits + misses, hits)


def fisher(hits: int, control_hits: int, trials: int) -> float:
    """Return the p-value of Fisher's exact test that hits are commoner than in as many control trials."""
    table = [[hits, trials - hits], [control_hits, trials - control_hits]]
    return float(stats.fisher_exact(table, alternative="greater").pvalue)


def _average_precision(samples: Samples) -> float:
    """Return the mean, over all hits, of the share of hits among the samples that are at least as quick."""
    hits_by_time = Counter(samples.hits)
    samples_by_time = Counter(samples.hits + samples.misses)
    hits_so_far = 0
    samples_so_far = 0
    total = 0.0
    for seconds in sorted(samples_by_time):
        hits_so_far += hits_by_time[seconds]
        samples_so_far += samples_by_time[seconds]
        total += hits_by_time[seconds] * hits_so_far / samples_so_far
    return total / len(samples.hits)
