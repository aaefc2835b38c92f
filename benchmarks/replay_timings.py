"""Recorded runs of real providers, replayed through the real hold on a virtual clock.

Give it a folder of `trial,seconds` files, such as those of Gu et al., "Auditing Prompt Caching in Language Model
APIs". Each run is calibrated on its first 64 misses and judged on the rest.
"""

import statistics
import sys
from pathlib import Path

from scipy import stats

from cachewall.audit.recorded import by_kind, read_trials
from tests.support.stopwatch import Bench, judge

ALPHA, CALIBRATION = 1e-8, 64


def main() -> None:
    leaking, flagged, costs = 0, 0, []
    for file in sorted(Path(sys.argv[1]).glob("*.csv")):
        rows = [] if file.name == "expected.csv" else read_trials(file)
        if not rows or stats.ks_2samp(*by_kind(rows), alternative="greater").pvalue >= ALPHA:
            continue
        used = [at for at, (trial, _) in enumerate(rows) if trial == "miss"][:CALIBRATION]
        rest = rows[used[-1] + 1 :]
        with Bench([rows[at][1] for at in used]) as bench:
            held = by_kind([(trial, bench.run(seconds).end) for trial, seconds in rest])
        before, after = judge(*by_kind(rest)), judge(*held)
        p_value = min(after.p_value, stats.ks_2samp(*held, alternative="greater").pvalue)
        leaking, flagged = leaking + 1, flagged + (p_value < ALPHA)
        costs.append(statistics.median(held[1]) / statistics.median(by_kind(rest)[1]))
        print(f"{file.stem:70} AUC {before.auc:.2f} to {after.auc:.2f}, p {p_value:.0e}, cost {costs[-1]:.2f}")
    print(f"{flagged} of {leaking} leaking runs are still flagged; the median cost is {statistics.median(costs):.2f}")


if __name__ == "__main__":
    main()
