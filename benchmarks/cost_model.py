"""Compares the cost model's estimates with the time of one call on one core.

python benchmarks/cost_model.py model.ov model.int8.ov [MORE...]

Name each float bundle before those that were made from it. A speed-up is against the last float bundle.
"""

from __future__ import annotations

import argparse
import time
from pathlib import Path

import ovdeploy
from ovdeploy.evaluation.cost import bundle_cost
from ovdeploy.runtime.devices import device_name
from ovdeploy.runtime.examples import example_inputs

SECONDS = 1.0


def quickest_call(bundle: ovdeploy.Bundle) -> float:
    """Return the processor time of the quickest call in microseconds, which other programs disturb the least."""
    predictor, feed = ovdeploy.Predictor(bundle.path, threads=1), example_inputs(bundle.signature)
    durations: list[float] = []
    while len(durations) < 10 or sum(durations) < SECONDS:
        started = time.process_time()
        predictor.run(feed)
        durations.append(time.process_time() - started)
    return min(durations) * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundles", type=Path, nargs="+")
    print(device_name("CPU"))
    print("| Bundle | Estimated ms | Measured ms | Estimated speed-up | Measured speed-up |\n|---|--:|--:|--:|--:|")
    reference = None
    for bundle in map(ovdeploy.Bundle, parser.parse_args().bundles):
        estimated, measured = bundle_cost(bundle, example_inputs(bundle.signature), "CPU"), quickest_call(bundle)
        if reference is None or bundle.manifest.precision == "fp32":
            reference = estimated, measured
        print(
            f"| {bundle.path.name} | {estimated / 1000:.2f} | {measured / 1000:.2f} "
            f"| {reference[0] / estimated:.2f}× | {reference[1] / measured:.2f}× |"
        )


if __name__ == "__main__":
    main()
