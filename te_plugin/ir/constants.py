"""Computes elementwise primitives in NumPy, as the program would round them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.dtypes import float0
from jax.extend.core import JaxprEqn
from numpy.typing import NDArray

Numbers = NDArray[Any]


def _quotient(a: Numbers, b: Numbers) -> Numbers:
    """That of integers is rounded towards zero."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


OPS: dict[str, Callable[..., Numbers]] = {
    "abs": np.abs,
    "add": np.add,
    "add_any": np.add,
    "and": np.bitwise_and,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "convert_element_type": np.asarray,
    "div": _quotient,
    "eq": np.equal,
    "erf": np.vectorize(math.erf, [float]),
    "erfc": np.vectorize(math.erfc, [float]),
    "exp": np.exp,
    "floor": np.floor,
    "ge": np.greater_equal,
    "gt": np.greater,
    "integer_pow": np.power,
    "is_finite": np.isfinite,
    "le": np.less_equal,
    "log": np.log,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "not": np.invert,
    "one_minus_square": lambda x: 1 - x * x,
    "or": np.bitwise_or,
    "pow": np.power,
    "rem": np.fmod,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases, mode="clip"),
    "shift_right_arithmetic": np.right_shift,
    "sign": np.sign,
    "sqrt": np.sqrt,
    "square": np.square,
    "stop_gradient": np.asarray,
    "sub": np.subtract,
    "tanh": np.tanh,
    "xor": np.bitwise_xor,
}
# These give an array of one number that same number.
_FILLING = frozenset(
    {"broadcast_in_dim", "copy", "name", "pvary", "reshape", "reshard", "sharding_constraint"}
    | {"squeeze", "stop_gradient", "tile", "transpose"}
)
# A float has every integer up to this.
MAX_WHOLE = 2**53


@functools.cache
def is_real(dtype: object) -> bool:
    """Whether it is a float, an integer of whole bytes, or a boolean."""
    plain = isinstance(dtype, np.dtype) and dtype.kind != "c" and dtype != float0
    return plain and (dtype.kind in "biu" or "float" in dtype.name)  # type: ignore[attr-defined]


def computed(
    name: str, operands: Sequence[Numbers], dtype: np.dtype, power: int | None = None
) -> Numbers | None:
    """Integers wrap around. It is None where XLA defines a result and NumPy does not."""
    if name not in OPS:
        return None
    with np.errstate(all="ignore"):
        wide = [x if x.dtype.kind in "biu" else x.astype(np.float64) for x in operands]
        if dtype.kind in "iu":
            last, ends = wide[-1], np.iinfo(dtype)
            divides = name in ("div", "rem") and (last <= 0).any()
            outside = last.dtype.kind == "f" and not ((ends.min <= last) & (last < ends.max)).all()
            shifts = name == "shift_right_arithmetic" and (dtype.kind == "u" or (last < 0).any())
            if divides or outside or shifts or name == "pow" or (power or 0) < 0:
                return None
        return np.asarray(OPS[name](*wide, *[power] * (name == "integer_pow"))).astype(dtype)


def as_number(x: Numbers) -> float | None:
    """A scalar as a float, if that is exact."""
    return float(x) if x.dtype.kind not in "iu" or abs(int(x)) <= MAX_WHOLE else None


def folded(eqn: JaxprEqn, numbers: Sequence[float]) -> float | None:
    """The number that fills an equation's result, if those fill its operands."""
    name = eqn.primitive.name
    if name in _FILLING:
        return numbers[0]
    if name not in OPS or not is_real(dtype := eqn.outvars[0].aval.dtype):  # type: ignore[attr-defined]
        return None
    operands = [np.asarray(n, var.aval.dtype) for n, var in zip(numbers, eqn.invars, strict=True)]  # type: ignore[attr-defined]
    result = computed(name, operands, dtype, eqn.params.get("y"))
    return None if result is None or result != result else as_number(result)
