"""What each elementwise op makes of one element of each operand."""

import math
import operator
from collections.abc import Callable

import numpy as np

from te_plugin.rewrite.formulas import ONE, ZERO, Formula, NoFormulaError, constant
from te_plugin.rewrite.tiles import algebra
from te_plugin.rewrite.tiles.algebra import TOKEN, kinds_of, lone_atom, plus, symbol, times
from te_plugin.rewrite.tiles.pieces import Element, Hot, Index, Unknown, hot, number

COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_ON_NUMBERS: dict[str, Callable[..., float]] = COMPARISONS | {
    "abs": np.abs,
    "add": np.add,
    "div": np.divide,
    "exp": np.exp,
    "is_finite": np.isfinite,
    "log": np.log,
    "logaddexp": np.logaddexp,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "tanh": np.tanh,
}
_MINUS_ONE = constant(-1.0)
# These are written in terms of the others.
_SPELLED: dict[str, Callable[..., Element]] = {
    "add_any": lambda a, b: applied("add", a, b),
    "and": lambda a, b: applied("mul", a, b),
    "neg": lambda a: applied("mul", a, _MINUS_ONE),
    "not": lambda a: applied("sub", ONE, a),
    "one_minus_square": lambda a: applied("sub", ONE, applied("mul", a, a)),
    "or": lambda a, b: applied("sub", applied("add", a, b), applied("mul", a, b)),
    "square": lambda a: applied("mul", a, a),
    "sub": lambda a, b: applied("add", a, applied("neg", b)),
}
NAMES = frozenset({*_ON_NUMBERS, *_SPELLED, "select_n"})


def number_of(value: Element) -> float | None:
    return (
        value.number if isinstance(value, Formula) else value if isinstance(value, float) else None
    )


def as_formula(value: Element) -> Formula:
    """An infinity or a NaN becomes an atom, which may only be added to and scaled."""
    if not isinstance(value, Formula | float):
        raise NoFormulaError
    return value if isinstance(value, Formula) else symbol("nonfinite", str(value), axes=[TOKEN])


def applied(name: str, *values: Element) -> Element:
    if name == "select_n" and (which := number_of(values[0])) in range(len(values) - 1):
        return values[1 + int(which or 0)]
    if unknown := [each for each in values if isinstance(each, Unknown)]:
        return unknown[0]
    if shifts := {each.shift for each in values if isinstance(each, Hot)}:
        if len(shifts) > 1:
            raise NoFormulaError
        on, off = (
            applied(name, *(each[side] if isinstance(each, Hot) else each for each in values))  # type: ignore[arg-type]
            for side in (0, 1)
        )
        return hot(on, off, *shifts)
    if name not in NAMES or any(isinstance(each, Index) for each in values):
        raise NoFormulaError
    if name in _SPELLED:
        return _SPELLED[name](*values)
    numbers = list(map(number_of, values))
    if name in _ON_NUMBERS and None not in numbers:
        with np.errstate(all="ignore"):
            return number(float(_ON_NUMBERS[name](*numbers)))
    formulas = [each for each in values if isinstance(each, Formula)]
    if len(formulas) == len(values):
        return _of_formulas(name, *formulas)
    if name == "select_n":
        return _masked(*values)
    return _with_nonfinite(name, formulas[0], *values)


def _masked(which: Element, *cases: Element) -> Formula:
    """A token's mask may hide the NaN that its label gives."""
    if len(cases) != 2 or ZERO not in cases or not isinstance(which, Formula):
        raise NoFormulaError
    shown, value = (which, cases[1]) if cases[0] == ZERO else (ONE - which, cases[0])
    if algebra.axes_of(shown) != {TOKEN}:
        raise NoFormulaError
    return symbol("nonfinite", str(value), shown)


def _is_a_peak(formula: Formula) -> bool:
    """A softmax guards its shift against rows with no finite logit, which the proof leaves out.

    Any other test for NaN or infinity is there on purpose, and is not decided.
    """
    each, _ = lone_atom(formula)
    return each is not None and each.kind in ("peak", "max")


def _with_nonfinite(name: str, formula: Formula, a: Element, b: Element) -> Element:
    other = b if a is formula else a
    if name in COMPARISONS and _is_a_peak(formula):
        return applied(name, *(ZERO if each is formula else each for each in (a, b)))
    if name == "add" or (other is math.nan and name in ("mul", "div")):
        return other
    if name in ("max", "logaddexp") and other == -math.inf:
        return formula
    if name == "mul" and len(formula.terms) == 1 and algebra.axes_of(formula) <= {TOKEN}:
        return times(formula, as_formula(other))
    raise NoFormulaError


def _is_tame(formula: Formula) -> bool:
    """A selection becomes a sum of products with 0 and 1, which hide no 1 / 0 or huge number."""
    return "pole" not in kinds_of(formula) and abs(algebra.offset_of(formula)) <= 16


def _of_formulas(name: str, *formulas: Formula) -> Formula:
    a, b = formulas[0], formulas[-1]
    if any("nonfinite" in kinds_of(each) for each in formulas):
        scales = (name == "mul" and ZERO not in formulas) or (
            name == "div" and "nonfinite" not in kinds_of(b)
        )
        if name != "add" and not scales:
            raise NoFormulaError
    match name:
        case "add":
            return plus(a, b)
        case "mul":
            return times(a, b)
        case "div" if b.number:
            # Rounded, so that it equals the same factor where that is written as a product.
            return a * float(np.float32(1 / b.number))
        case "div" if b.number is None:
            return times(a, algebra.reciprocal(b))
        case "exp":
            return algebra.exp(a)
        case "log":
            return algebra.log(a)
        case "logaddexp":
            return algebra.log(plus(algebra.exp(a), algebra.exp(b)))
        case "abs" if algebra.is_positive(a):
            return a
        case "is_finite" if _is_a_peak(a):
            return ONE
        case "gt" | "eq" if ZERO in formulas and algebra.is_positive(a + b):
            return ONE if name == "gt" and b == ZERO else ZERO
        # To compare a value with itself is to test for NaN.
        case "tanh" | "max" | "min" | "gt" | "eq" if name != "eq" or a != b:
            return symbol(name, *formulas)
        case "lt":
            return _of_formulas("gt", b, a)
        case "ge" | "le" | "ne":
            return ONE - _of_formulas({"ge": "lt", "le": "gt", "ne": "eq"}[name], a, b)
        case "select_n" if len(formulas) == 3 and times(a, a) == a and all(map(_is_tame, formulas)):
            return plus(times(a, b), times(ONE - a, formulas[1]))
    raise NoFormulaError
