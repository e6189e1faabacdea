"""Computes the values that depend only on scalar literals, as the program would round them."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from jax.dtypes import float0
from jax.extend.core import JaxprEqn

_SCALAR_OPS: dict[str, Callable[..., object]] = {
    "abs": np.abs,
    "add": np.add,
    "and": np.logical_and,
    "convert_element_type": np.asarray,
    "div": np.divide,
    "eq": np.equal,
    "exp": np.exp,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "log": np.log,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "not": np.logical_not,
    "or": np.logical_or,
    "pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "select_n": lambda which, *cases: cases[int(which)],
    "sqrt": np.sqrt,
    "square": np.square,
    "sub": np.subtract,
}
# These are never folded.
_CURVES: dict[str, Callable[..., object]] = {
    "add_any": np.add,
    "dot_general": np.multiply,
    "erf": math.erf,
    "erfc": math.erfc,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "one_minus_square": lambda x: 1 - x * x,
    "tanh": np.tanh,
}
# These give an array of one number that same number.
_FILLING = frozenset(
    {"broadcast_in_dim", "copy", "name", "pvary", "reshape", "reshard", "sharding_constraint"}
    | {"squeeze", "stop_gradient", "tile", "transpose"}
)


def is_real(dtype: object) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind != "c" and dtype != float0


def is_scalar_op(name: str) -> bool:
    return name in _SCALAR_OPS or name == "integer_pow"


def applied(eqn: JaxprEqn, numbers: Sequence[float]) -> float | None:
    """An elementwise equation on those numbers, in float64. NaN and infinity are numbers here."""
    name = eqn.primitive.name
    with np.errstate(all="ignore"):
        if name == "integer_pow":
            return float(np.float64(numbers[0]) ** eqn.params["y"])
        op = _SCALAR_OPS.get(name) or _CURVES.get(name)
        return float(op(*map(np.float64, numbers))) if op else None  # type: ignore[arg-type]


def folded(eqn: JaxprEqn, numbers: Sequence[float]) -> float | None:
    """The number that fills an equation's result, if those fill its operands."""
    name = eqn.primitive.name
    if name in _FILLING:
        return numbers[0]
    if not is_scalar_op(name) or not is_real(dtype := eqn.outvars[0].aval.dtype):  # type: ignore[attr-defined]
        return None
    if name in ("and", "or", "not") and dtype != np.dtype(bool):
        return None
    exact = np.float64(applied(eqn, numbers))
    if dtype.kind in "iu" and not np.iinfo(dtype).min <= exact <= np.iinfo(dtype).max:
        return None
    with np.errstate(all="ignore"):
        number = float(np.asarray(exact).astype(dtype))
    return None if math.isnan(number) else number
