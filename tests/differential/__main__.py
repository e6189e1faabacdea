"""Compares many random models with their swapped selves. Run it from tests/, on a CPU."""

import argparse
import collections
import gc
import sys

import jax

from differential.comparison import Case, NothingToCompareError, difference

parser = argparse.ArgumentParser("python -m differential", description=__doc__)
parser.add_argument("first", type=int, help="the first seed")
parser.add_argument("count", type=int)
args = parser.parse_args()
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_disable_most_optimizations", True)
# Source lines are a good part of the time that tracing takes, and nothing here reads them.
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(100_000)

failures, compared, layers = 0, 0, []
for seed in range(args.first, args.first + args.count):
    try:
        found = difference(case := Case(seed), layers)
    except NothingToCompareError as error:
        print(f"skipped {error}", flush=True)
        continue
    compared += 1
    if found:
        failures += 1
        print(f"{case}: {found[:400]}", flush=True)
    # Each compiled program holds memory maps, of which a process has only so many.
    if seed % 100 == 99:
        jax.clear_caches()
outcomes = (
    (x.kind, "left" if x.backend == "stock" else "fused" if x.fused_with else "taken")
    for x in layers
)
for (kind, outcome), count in sorted(collections.Counter(outcomes).items()):
    print(f"{count:6} {kind} {outcome}")
print(f"{failures} of {compared} seeds differ.")
sys.exit(bool(failures))
