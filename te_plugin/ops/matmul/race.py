"""Finds the fastest of cuBLASLt's algorithms for one GEMM, on a card at its power limit."""

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import Protocol

FIRST_CHOICE = ""

# A race takes about five stages' time, which must hold a few rounds of the longest GEMM.
_STAGE_MS, _LONGEST_MS = 55, 8
_BURST_MS = 0.5
_GROUP = 4
_MARGIN = 0.01


class Trial(Protocol):
    """The GEMM on random operands. csrc/handlers/gemm_trial.cc has it."""

    def others(self) -> list[str]:
        """The algorithms to try beside the first choice."""

    def digest(self, algorithm: str, /) -> int | None:
        """A hash of the result's bits, or None if the algorithm does not run."""

    def time(self, bursts: Sequence[tuple[str, int]], /) -> list[float]:
        """Runs each so many times. Gives one GEMM's milliseconds, or infinity if it did not run."""


def _shares(trial: Trial, entrants: list[str], once: float, budget: float) -> dict[str, float]:
    """Each entrant's time as a share of the first choice's, best first.

    At the power limit the clock jumps by 15% within tens of milliseconds. So bursts are short, and
    each is compared with one of the first choice that ran just before or after it.
    """
    launches = math.ceil(_BURST_MS / once)
    groups = [[FIRST_CHOICE, *entrants[i : i + _GROUP]] for i in range(0, len(entrants), _GROUP)]
    rounds = max(1, int(budget / (once * launches * sum(map(len, groups)))))
    order = [group[:: -1 if i % 2 else 1] for i in range(rounds) for group in groups]
    times = iter(trial.time([(name, launches) for group in order for name in group]))
    samples: dict[str, list[float]] = {name: [] for name in entrants}
    for group in order:
        took = {name: next(times) for name in group}
        first = took.pop(FIRST_CHOICE)
        for name, ms in took.items():
            samples[name].append(ms / first)
    medians = {name: statistics.median(shares) for name, shares in samples.items()}
    return dict(sorted(medians.items(), key=lambda item: item[1]))


def fastest(trial: Trial) -> str:
    """An algorithm wins only with the first choice's bits, so timing never changes a result."""
    expected = trial.digest(FIRST_CHOICE)
    if expected is None:
        raise RuntimeError("cuBLASLt has no algorithm for it")
    once = min(trial.time([(FIRST_CHOICE, 1)] * 3))
    entrants = trial.others()[: int(_STAGE_MS / once)] if once < _LONGEST_MS else []
    if not entrants:
        return FIRST_CHOICE

    # A kernel's first launch loads it. The two heats then bring the card to its power limit.
    trial.time([(name, 1) for name in entrants])
    entrants = [*_shares(trial, entrants, once, _STAGE_MS)][: 2 * _GROUP]
    ranked = _shares(trial, entrants, once, _STAGE_MS)
    exact = (name for name in ranked if ranked[name] < 1 and trial.digest(name) == expected)
    if finalists := [*itertools.islice(exact, _GROUP - 1)]:
        best, share = next(iter(_shares(trial, finalists, once, 2 * _STAGE_MS).items()))
        if share < 1 - _MARGIN:
            return best
    return FIRST_CHOICE
