"""How often a verdict says "met" although the true drop is over the budget. The target is at most 5% in every cell.

    python benchmarks/false_verdicts.py [--data FOLDER] [--runs 100] [--cases PATTERN]

A case is a large population of samples, scored once by the product's own metric for a float model and a candidate. The
drop on all of it is the true drop. Each run draws samples from it, and judges them with `Budget.judge` at the default
confidence, against a budget that the true drop is 1.25, 2 or 3 times. The last column judges a budget of three times
the true drop, to show what the same evidence can confirm. With --data, real INT8 models are cases too.
"""

from __future__ import annotations

import argparse
import dataclasses
import fnmatch
import sys

import numpy as np

from ovdeploy.evaluation.budget import Budget
from ovdeploy.evaluation.paired_scores import PairedScores
from verdict_cases import real_cases, simulated_cases

SAMPLES = (50, 200, 500, 1000, 5000)
TIMES_THE_BUDGET = (1.25, 2, 3)
TARGET = 0.05


def drawn(population: PairedScores, rows: list[int]) -> PairedScores:
    """Return these samples' scores. The checks of single classes are left out, as they can only turn "met" down."""
    return dataclasses.replace(
        population,
        before=[population.before[row] for row in rows],
        after=[population.after[row] for row in rows],
        top_classes=[population.top_classes[row] for row in rows] if population.top_classes else (),
        answers=(),
        checked=(),
        groups=None,
    )


def shares_met(population: PairedScores, true_drop: float, samples: int, runs: int) -> np.ndarray:
    """Return the share of runs that say "met" for each budget that is too small, and then for a wide one."""
    random = np.random.default_rng(samples)
    budgets = [Budget(true_drop / times) for times in (*TIMES_THE_BUDGET, 1 / 3)]
    met = []
    for _ in range(runs):
        scores = drawn(population, random.integers(len(population), size=samples).tolist())
        met.append([budget.judge(scores).met is True for budget in budgets])
    return np.mean(met, 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", help="the folder of real data")
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--cases", default="*")
    arguments = parser.parse_args()
    cases = simulated_cases() | (real_cases(arguments.data) if arguments.data else {})
    print(f"| Case | True drop | {' | '.join(f'{count:,}' for count in SAMPLES)} | Confirmed at 1,000 |")
    print("|---" + "|--:" * (len(SAMPLES) + 2) + "|")
    worst = 0.0
    for name in fnmatch.filter(cases, arguments.cases):
        population, true_drop = cases[name]()
        shares = {count: shares_met(population, true_drop, count, arguments.runs) for count in SAMPLES}
        cells = [share[:-1].max() for share in shares.values()]
        worst = max(worst, *cells)
        told = " | ".join(f"{share:.1%}" for share in cells)
        print(f"| {name} | {true_drop * 100:.2f} | {told} | {shares[1000][-1]:.0%} |", flush=True)
    print(f"The worst cell says met in {worst:.1%} of runs; the target is {TARGET:.0%}.")
    return int(worst > TARGET)


if __name__ == "__main__":
    sys.exit(main())
