"""Evaluates a few nodes in NumPy, on probe data, to learn which function they compute.

Probes are float64 matrices of [rows, columns]. Every value keeps two axes, so the program's own
broadcasts and reshapes do nothing here; the matchers check that they mean nothing more.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from te_plugin.kernels.ffi import FLOATS
from te_plugin.surgery.graph import Graph, Node, Origin, Value

_erfc = np.vectorize(math.erfc, otypes=[float])

ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "abs": np.abs,
    "add": np.add,
    "add_any": np.add,
    "copy": np.asarray,
    "div": np.divide,
    "eq": np.equal,
    "erf": lambda x: 1.0 - _erfc(x),
    "erfc": _erfc,
    "exp": np.exp,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "logistic": lambda x: 1.0 / (1.0 + np.exp(-x)),
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "neg": np.negative,
    "one_minus_square": lambda x: 1.0 - x * x,
    "pow": np.power,
    "pvary": np.asarray,
    "rsqrt": lambda x: 1.0 / np.sqrt(x),
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
    "sqrt": np.sqrt,
    "square": np.square,
    "sub": np.subtract,
    "tanh": np.tanh,
}


_LOGIC: dict[str, Callable[..., Any]] = {"ne": np.not_equal, "not": np.logical_not}
SCALAR_OPS = frozenset({*ELEMENTWISE, *_LOGIC, "and", "convert_element_type"})


def scalar(node: Node, numbers: Iterable[float]) -> float:
    """One element of an elementwise node's result, rounded to its dtype. NaN if unknown."""
    dtype = node.outputs[0].dtype
    if node.name in ("and", "not") and dtype != np.dtype(bool):
        return math.nan
    compute = _LOGIC.get(node.name) or ELEMENTWISE.get(node.name, np.asarray)
    with np.errstate(all="ignore"):
        return float(np.asarray(compute(*map(np.asarray, numbers))).astype(dtype))


class UnknownError(Exception):
    """The nodes use something that is not evaluated here."""


def is_elementwise(node: Node) -> bool:
    if node.name == "convert_element_type":
        return node.outputs[0].dtype in FLOATS
    return node.name in ELEMENTWISE or node.name == "integer_pow"


def _apply(node: Node, args: list[Any]) -> list[Any]:
    if node.name == "custom_jvp_call":
        return run_graph(node.bodies[0], args)
    if node.name == "reduce_sum":
        return [args[0].mean(-1, keepdims=True) * node.inputs[0].shape[-1]]
    if node.name in ("broadcast_in_dim", "reshape", "reshard"):
        return args
    if not is_elementwise(node) or jnp.issubdtype(node.outputs[0].dtype, jnp.integer):
        raise UnknownError(node.name)
    if node.name == "integer_pow":
        return [args[0] ** node.params["y"]]
    return [ELEMENTWISE.get(node.name, np.asarray)(*args).astype(float)]


def literal(value: Value) -> np.ndarray:
    """A value that is computed from scalar literals alone."""
    if value.producer is not None:
        node = value.producer
        if node.name == "reduce_sum":
            raise UnknownError(node.name)
        return _apply(node, list(map(literal, node.inputs)))[node.outputs.index(value)]
    if value.origin != Origin.LITERALS:
        raise UnknownError("a value that is not known while tracing")
    return np.full((1, 1), float(value.constant))


def run(nodes: Iterable[Node], given: Mapping[Value, Any]) -> dict[Value, Any]:
    """The values of `nodes`, which are in running order, and of the literals that they read."""
    env = dict(given)
    with np.errstate(all="ignore"):
        for node in nodes:
            env.update({value: literal(value) for value in node.inputs if value not in env})
            outputs = _apply(node, [env[value] for value in node.inputs])
            env.update(zip(node.outputs, outputs, strict=True))
    return env


def run_graph(graph: Graph, args: Iterable[Any]) -> list[Any]:
    env = run(graph.nodes, dict(zip(graph.inputs, args, strict=True)))
    return [env[value] if value in env else literal(value) for value in graph.sink.inputs]


def literals_in(nodes: Iterable[Node]) -> set[float]:
    """The finite numbers that the nodes and their bodies read."""
    found: set[float] = set()
    for node in nodes:
        found.update(literal(v).item() for v in node.inputs if v.origin == Origin.LITERALS)
        for body in node.bodies:
            found |= literals_in(body.nodes)
    return {number for number in found if math.isfinite(number)}
