"""Compares seeded whole models with their stock selves. Run it from tests/.

With no GPU it runs in a preview of an H100, where --small keeps that quick.
"""

import argparse
import collections
import os
import sys

from whole_models.specs import spec_of
from whole_models.workers import outcomes

parser = argparse.ArgumentParser("python -m whole_models", description=__doc__)
parser.add_argument("first", type=int, help="the first seed")
parser.add_argument("count", type=int)
parser.add_argument("--workers", type=int, default=1, help="each takes up to 5 GiB of the GPU")
parser.add_argument("--small", action="store_true", help="sizes for a CPU")
args = parser.parse_args()
if min(args.first + 1, args.count, args.workers) < 1:
    parser.error("Give a first seed from 0, and at least one seed and one worker.")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

specs = [spec_of(seed, args.small) for seed in range(args.first, args.first + args.count)]
# The slowest first, so that no worker is left alone with them.
specs.sort(key=lambda spec: (not spec.default_flags, not spec.experts))
failed, taken = [], collections.Counter()
for spec, outcome in outcomes(specs, args.workers):
    taken.update(outcome.taken)
    used = " ".join(f"{share:4.0%}" for share in outcome.used.values()) or "none"
    print(
        f"seed {spec.seed:3} {'DIFFERS' if outcome.problems else 'agrees '} {spec.recipe:21}"
        f"{used} of the limits ({outcome.closest}), "
        f"{outcome.quantized_share:4.0%} quantized, "
        f"{outcome.seconds:3.0f} s: {', '.join(outcome.taken)}",
        flush=True,
    )
    if outcome.problems:
        failed.append(spec.seed)
        print(spec, *outcome.problems[:4], sep="\n    ", flush=True)
for kind, count in sorted(taken.items()):
    print(f"{count:6} models took {kind}")
print(f"{len(specs) - len(failed)} of {len(specs)} models agree with stock.")
sys.exit(f"These seeds do not: {sorted(failed)}" if failed else 0)
