"""Finds the fastest of cuBLASLt's algorithms for one GEMM, on a card at its power limit."""

import statistics
from collections.abc import Sequence
from typing import Protocol

FIRST_CHOICE = ""

_HEAT_MS, _FINAL_MS = 90, 200
_FINALISTS, _ROUNDS = 2, 4
_MARGIN = 0.01


class Trial(Protocol):
    """The GEMM on random operands. csrc/handlers/gemm_trial.cc has it."""

    def others(self) -> list[str]:
        """The algorithms to try beside the first choice."""

    def digest(self, algorithm: str, /) -> int | None:
        """A hash of the result's bits, or None if the algorithm does not run."""

    def time(self, bursts: Sequence[tuple[str, int]], /) -> list[float]:
        """Runs each algorithm so many times, and gives the milliseconds that one GEMM took."""


def _rounds(
    trial: Trial, entrants: list[str], rounds: int, launches: int
) -> dict[str, list[float]]:
    """Every other round runs backwards, so that a drifting clock favours nobody."""
    order = [name for i in range(rounds) for name in entrants[:: -1 if i % 2 else 1]]
    times: dict[str, list[float]] = {name: [] for name in entrants}
    for name, ms in zip(order, trial.time([(name, launches) for name in order]), strict=True):
        times[name].append(ms)
    return times


def fastest(trial: Trial) -> str:
    """An algorithm wins only with the first choice's bits, so timing never changes a result."""
    expected = trial.digest(FIRST_CHOICE)
    if expected is None:
        raise RuntimeError("cuBLASLt has no algorithm for it")
    (once,) = trial.time([(FIRST_CHOICE, 1)])
    affordable = int(_HEAT_MS / once / 3)
    exact = [name for name in trial.others()[:affordable] if trial.digest(name) == expected]
    if not exact:
        return FIRST_CHOICE

    heats = _rounds(trial, exact, 2, max(1, int(_HEAT_MS / once / 3 / len(exact))))
    finalists = sorted(exact, key=lambda name: sum(heats[name]))[:_FINALISTS]
    entrants = [FIRST_CHOICE, *finalists]
    launches = max(1, int(_FINAL_MS / once / _ROUNDS / len(entrants)))
    final = _rounds(trial, entrants, _ROUNDS, launches)

    def share(name: str) -> float:
        return statistics.median(
            a / b for a, b in zip(final[name], final[FIRST_CHOICE], strict=True)
        )

    best = min(finalists, key=share)
    return best if share(best) < 1 - _MARGIN else FIRST_CHOICE
