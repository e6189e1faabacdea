"""Formulas for one element of an array, in a normal form where sums over tiles add up.

An atom does not say which token, word or place along the width it is for: the piece that holds
the formula does. A sum has the set of indices that it runs over, as the bits of an integer. So a
tile that is skipped, or counted twice, gives another formula.
"""

import collections
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, cast

from te_plugin.rewrite.formulas import ONE, ZERO, Formula, NoFormulaError, Term, atom, constant

TOKEN, WORD, WIDTH = range(3)
# Each of these is 0 or 1.
FLAGS = frozenset({"flag", "below", "gt", "eq"})
# A constant this low masks a logit as -inf does, beside terms that are of the logits' size.
_MASKED, _MODEST = -1e9, 1e3
_OF_LOGITS = frozenset({"x", "kernel", "bias", "at", "sum", "tanh", "peak", "max", "logsumexp"})


@dataclasses.dataclass(frozen=True, eq=False)
class Atom:
    """It varies along `axes`. `kinds` has its own kind and those of all the atoms inside it.

    A "sum", a "logsumexp" and a "peak" have the arguments (formula, axis, indices).
    """

    kind: str
    args: tuple[Any, ...]
    axes: frozenset[int]
    kinds: frozenset[str]


class Word(NamedTuple):
    """The word `slope * label + offset`."""

    slope: int
    offset: int


# Equal atoms are one object, since a running maximum nests as deep as there are tiles.
_ATOMS = weakref.WeakValueDictionary[tuple[object, ...], Atom]()
Factors = list[tuple[Atom, int]]


def atoms_of(formula: Formula) -> set[Atom]:
    return cast(set[Atom], formula.atoms)


def factors_of(term: Term) -> Factors:
    return cast(Factors, list(term))


def axes_of(formula: Formula) -> frozenset[int]:
    return frozenset().union(*(each.axes for each in atoms_of(formula)))


def kinds_of(formula: Formula) -> frozenset[str]:
    return frozenset().union(*(each.kinds for each in atoms_of(formula)))


def symbol(kind: str, *args: object, axes: Iterable[int] | None = None) -> Formula:
    """An atom. Unless told otherwise, it varies as its arguments do."""
    inner = [each for each in args if isinstance(each, Formula)]
    own = frozenset().union(*map(axes_of, inner)) if axes is None else frozenset(axes)
    kinds = frozenset({kind}).union(*map(kinds_of, inner))
    return atom(_ATOMS.setdefault((kind, args, own), Atom(kind, args, own, kinds)))


def reduction(kind: str, formula: Formula, axis: int, indices: int) -> Formula:
    return symbol(kind, formula, axis, indices, axes=axes_of(formula) - {axis})


def lone_atom(formula: Formula) -> tuple[Atom | None, float]:
    """The atom that it is a multiple of, if there is one, and that factor."""
    if len(formula.terms) == 1:
        ((term, number),) = formula.terms
        if [power for _, power in term] == [1]:
            return factors_of(term)[0][0], number
    return None, 0.0


def offset_of(formula: Formula) -> float:
    return dict(formula.terms).get(frozenset(), 0.0)


def exp(exponent: Formula) -> Formula:
    if offset_of(exponent) <= _MASKED:
        modest = all(abs(number) < _MODEST for term, number in exponent.terms if term)
        if modest and kinds_of(exponent) <= _OF_LOGITS:
            return ZERO
    if (number := exponent.number) is None:
        return symbol("exp", exponent)
    if number > 80:
        raise NoFormulaError
    return constant(math.exp(number))


def is_positive(formula: Formula) -> bool:
    each, number = lone_atom(formula)
    if each and each.kind == "max":
        return number > 0 and any((arg.number or 0) > 0 for arg in each.args)
    return number > 0 and each.kind == "exp" if each else (formula.number or 0) > 0


def log(formula: Formula) -> Formula:
    each, number = lone_atom(formula)
    if each and each.kind == "exp" and number > 0:
        return each.args[0] + constant(math.log(number))
    if (formula.number or 0) > 0:
        return constant(math.log(formula.number or 0))
    raise NoFormulaError


def reciprocal(formula: Formula) -> Formula:
    """It is a "pole" if the divisor may be 0."""
    each, number = lone_atom(formula)
    if each and each.kind == "exp":
        return exp(each.args[0] * -1) * (1 / number)
    return symbol("reciprocal" if is_positive(formula) else "pole", formula)


def monomial(factors: Iterable[tuple[Atom, int]], number: float = 1.0) -> Formula:
    """Their product, which has one exponential at most."""
    powers, exponents = collections.Counter[Atom](), []
    for each, power in factors:
        if each.kind == "exp":
            exponents.append(each)
        else:
            powers[each] = 1 if each.kind in FLAGS else powers[each] + power
    if len(exponents) == 1:
        powers[exponents.pop()] = 1
    rest = Formula.of([(frozenset(powers.items()), number)])
    return rest * exp(sum((each.args[0] for each in exponents), ZERO)) if exponents else rest


def times(a: Formula, b: Formula) -> Formula:
    for one, other in (a, b), (b, a):
        if (number := one.number) is not None:
            return other * number
    parts = (monomial(factors_of(s) + factors_of(t), m * n) for s, m in a.terms for t, n in b.terms)
    return Formula.of(term for part in parts for term in part.terms)


def plus(*formulas: Formula) -> Formula:
    total = Formula.of(term for formula in formulas for term in formula.terms)
    if len(total.terms) < 2:
        return total
    for axis in {each.args[1] for each in atoms_of(total) if each.kind == "sum"}:
        total = Formula.of(_joined_sums(total, axis))
    return Formula.of(_joined_exponentials(total))


def _joined_sums(formula: Formula, axis: int) -> Iterator[tuple[Term, float]]:
    """Sums of one summand become one sum for each factor that some of the indices have."""
    groups = collections.defaultdict(list)
    for term, number in formula.terms:
        sums = [f for f in factors_of(term) if f[0].kind == "sum" and f[0].args[1] == axis]
        if [power for _, power in sums] == [1]:
            summand, _, indices = sums[0][0].args
            groups[term - {sums[0]}, summand].append((indices, number))
        else:
            yield term, number
    for (rest, summand), parts in groups.items():
        sets: dict[float, int] = {}
        for indices, number in parts:
            before, sets, fresh = sets, collections.defaultdict(int), indices
            for factor, others in before.items():
                sets[factor] |= others & ~indices
                sets[factor + number] |= others & indices
                fresh &= ~others
            sets[number] |= fresh
            sets = {factor: own for factor, own in sets.items() if own}
        for factor, indices in sets.items():
            ((term, _),) = reduction("sum", summand, axis, indices).terms
            yield rest | term, factor


def _joined_exponentials(formula: Formula) -> Iterator[tuple[Term, float]]:
    """exp(s + logsumexp over A) + exp(s + logsumexp over B) is that over both, if none is twice."""
    groups: dict[tuple[Term, float, Formula, Formula], int] = {}
    for term, number in formula.terms:
        power = next((each for each, _ in factors_of(term) if each.kind == "exp"), None)
        exponent = power.args[0] if power else ZERO
        found = [e for e in atoms_of(exponent) if e.kind == "logsumexp"]
        found = [e for e in found if atom(e).terms <= exponent.terms]
        if len(found) == 1:
            logits, _, indices = found[0].args
            shift = Formula(exponent.terms - atom(found[0]).terms)
            key = term - {(power, 1)}, number, shift, logits
            if not groups.get(key, 0) & indices:
                groups[key] = groups.get(key, 0) | indices
                continue
        yield term, number
    for (rest, number, shift, logits), indices in groups.items():
        total = exp(shift + reduction("logsumexp", logits, WORD, indices))
        yield from (Formula.of([(rest, number)]) * total).terms


def summed(formula: Formula, axis: int, indices: int) -> Formula:
    """What does not vary along the axis moves out of the sum, even from inside an exponential."""
    parts = []
    for term, number in formula.terms:
        inner, outer = ONE, constant(number)
        for each, power in factors_of(term):
            if each.kind == "exp":
                terms = each.args[0].terms
                own = frozenset(t for t in terms if axis in axes_of(Formula(frozenset({t}))))
                inner, outer = inner * exp(Formula(own)), outer * exp(Formula(terms - own))
            elif axis in each.axes:
                inner *= atom(each, power)
            else:
                outer *= atom(each, power)
        only, _ = lone_atom(inner)
        if inner == ONE:
            total = constant(indices.bit_count())
        elif only and only.kind == "exp" and axis == WORD:
            total = exp(reduction("logsumexp", only.args[0], WORD, indices))
        else:
            total = reduction("sum", inner, axis, indices)
        parts.append(times(outer, total))
    return plus(*parts)


def replaced(formula: Formula, change: Callable[[Atom], Formula]) -> Formula:
    def product(term: Term, number: float) -> Formula:
        factors = (change(each) for each, power in factors_of(term) for _ in range(power))
        return functools.reduce(times, factors, constant(number))

    return plus(*(product(*term) for term in formula.terms))


def at_word(formula: Formula, word: Word) -> Formula:
    """Its value for that word. So the weight's column times x is the same as the picked logit."""

    def change(each: Atom) -> Formula:
        if WORD not in each.axes:
            return atom(each)
        # Inside a sum over the tokens, "the token" is another one than the label's.
        if each.kind in ("sum", "peak") and each.args[1] == TOKEN:
            raise NoFormulaError
        axes = each.axes - {WORD} | ({TOKEN} if word.slope else set())
        if not any(isinstance(arg, Formula) for arg in each.args):
            return symbol("at", atom(each), word, axes=axes)
        args = (at_word(arg, word) if isinstance(arg, Formula) else arg for arg in each.args)
        return exp(*args) if each.kind == "exp" else symbol(each.kind, *args, axes=axes)

    return replaced(formula, change)
