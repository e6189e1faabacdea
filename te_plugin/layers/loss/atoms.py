"""The atoms of a loss's formulas, and what they are worth once the statistics are known."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from te_plugin.ir.views import View
from te_plugin.ops.cross_entropy.types import Statistics
from te_plugin.runtime.markers import with_gradient_of
from te_plugin.symbolic.formulas import ZERO, Formula, atom, constant

# These have a value for each word, and the next one for each token.
PRODUCTS, SOFTMAX, HOT = "products", "softmax", "one-hot"
LOGSUMEXP = "logsumexp"
# What a gather does with a label outside the vocabulary, if it gives no fixed number.
CLIPS, CLIPS_WITHOUT_GRADIENT = "clips", "clips without gradient"


@dataclasses.dataclass(frozen=True)
class Capped:
    """tanh(scale * PRODUCTS). The logits are a multiple of this or of PRODUCTS: of their unit."""

    scale: float


@dataclasses.dataclass(frozen=True)
class Statistic:
    """The `peak`, its place `argmax`, the `picked` element or the `mean` of a unit."""

    name: str
    unit: Hashable


@dataclasses.dataclass(frozen=True)
class Wrapped:
    """`how` is "exp", "stopped" for no gradient, or "finite" for 0 in place of anything else."""

    how: str
    formula: Formula


@dataclasses.dataclass(frozen=True)
class Picked:
    """`formula` where the label is in the vocabulary. `outside` says what it is elsewhere."""

    formula: Formula
    outside: float | str


@dataclasses.dataclass(frozen=True)
class Ruled:
    """The result of a custom_vjp: `value`, with the gradient of `formula`."""

    formula: Formula
    value: Formula


def is_unit(each: Hashable) -> bool:
    return each == PRODUCTS or isinstance(each, Capped)


def all_atoms(formula: Formula, *, stopped: bool = True) -> Iterator[Hashable]:
    """At any depth, and without `stopped` only those that get a gradient."""
    for each in formula.atoms:
        if isinstance(each, Wrapped) and each.how == "stopped" and not stopped:
            continue
        yield each
        if isinstance(each, Wrapped | Picked | Ruled):
            yield from all_atoms(each.formula, stopped=stopped)


def uses(formula: Formula, statistic: str, *, stopped: bool = True) -> bool:
    found = all_atoms(formula, stopped=stopped)
    return any(isinstance(each, Statistic) and each.name == statistic for each in found)


def by_word(each: Hashable) -> bool:
    if isinstance(each, Wrapped):
        return any(map(by_word, each.formula.atoms))
    return is_unit(each) or each in (SOFTMAX, HOT)


def substituted(formula: Formula, change: Callable[[Hashable], Formula | None]) -> Formula:
    """With each atom for which `change` gives a formula replaced by that."""
    total = ZERO
    for term, number in formula.terms:
        product = constant(number)
        for each, power in term:
            new = change(each)
            product *= atom(each, power) if new is None else new**power
        total += product
    return total


def in_vocabulary(formula: Formula) -> Formula:
    """What it is for a token whose label is in the vocabulary."""

    def change(each: Hashable) -> Formula | None:
        return in_vocabulary(each.formula) if isinstance(each, Picked | Ruled) else None

    return substituted(formula, change)


def is_affine(formula: Formula) -> bool:
    """Whether its gradient depends on no statistic, but for a multiple of the log-sum-exp."""

    def degree(each: Hashable) -> float:
        if isinstance(each, Picked | Ruled):
            return 1 if is_affine(each.formula) else 2
        if isinstance(each, Wrapped) and each.how != "stopped":
            return 2
        return 0 if isinstance(each, View) else 0.5 if each == LOGSUMEXP else 1

    return all(sum(degree(a) * abs(power) for a, power in term) <= 1 for term, _ in formula.terms)


@dataclasses.dataclass(frozen=True)
class Values:
    """The logits are `factor` times their unit. `others` has the arrays that are atoms.

    With `picks_the_peak`, a token with no label has its largest logit as the picked one.
    """

    statistics: Statistics
    factor: float
    labelled: Array | None
    others: Mapping[View, Array]
    picks_the_peak: bool

    def _key(self, each: Hashable) -> str:
        """A set's order changes from run to run, and the program must not."""
        if isinstance(each, Wrapped | Picked | Ruled):
            fields = vars(each).values()
            return str([self._terms(x) if isinstance(x, Formula) else x for x in fields])
        return str([*self.others].index(each) if isinstance(each, View) else each)

    def _terms(self, formula: Formula) -> list[tuple[list[tuple[str, int]], float]]:
        return sorted((sorted((self._key(a), p) for a, p in t), n) for t, n in formula.terms)

    def of(self, formula: Formula) -> Array:
        atoms, terms = {self._key(each): each for each in formula.atoms}, []
        for powers, number in self._terms(formula):
            factors = [self._atom(atoms[key]) ** power for key, power in powers]
            terms.append(functools.reduce(jnp.multiply, factors, jnp.float32(number)))
        return functools.reduce(jnp.add, terms, jnp.zeros_like(self.statistics.logsumexp))

    def _atom(self, each: Hashable) -> Array:
        found = self.statistics
        match each:
            case View():
                return self.others[each].astype(jnp.float32)
            case Statistic("peak") if self.picks_the_peak:
                return jnp.where(self.labelled, found.peak, found.picked) / self.factor  # type: ignore[arg-type]
            case Statistic(name):
                return getattr(found, name) / self.factor
            case Wrapped("exp", formula):
                return jnp.exp(self.of(formula))
            case Wrapped("stopped", formula):
                return lax.stop_gradient(self.of(formula))
            case Wrapped(_, formula):
                return jnp.where(jnp.isfinite(value := self.of(formula)), value, 0)
            case Ruled(formula, value):
                return with_gradient_of(self.of(formula), self.of(value))
            case Picked(formula, outside):
                inside = self.of(formula)
                others = {CLIPS: inside, CLIPS_WITHOUT_GRADIENT: lax.stop_gradient(inside)}
                return jnp.where(self.labelled, inside, others.get(outside, outside))  # type: ignore[arg-type, call-overload]
        assert each == LOGSUMEXP, each
        return found.logsumexp
