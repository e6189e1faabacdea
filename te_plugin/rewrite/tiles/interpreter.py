"""Runs a graph on pieces in place of arrays. Its loops really run, with their counters known."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from te_plugin.quant.sources import FLOATS
from te_plugin.rewrite import constants, views
from te_plugin.rewrite.formulas import ONE, NoFormulaError
from te_plugin.rewrite.graph import Graph, Node, Value
from te_plugin.rewrite.tiles import elements, indexing, moves
from te_plugin.rewrite.tiles.elementwise import INT32, apply, scalar_of
from te_plugin.rewrite.tiles.pieces import Tiled, Unknown, UnprovedError, along, filled, number
from te_plugin.rewrite.tiles.reductions import dot, reduced
from te_plugin.runtime import control_flow, private

# In ops that are run, for both rules together. One on many pieces counts as several.
MAX_WORK = 60_000
_TOO_LONG = f"its loops run over {MAX_WORK} ops; use larger tiles"
_KEEPING = {"copy", "optimization_barrier", "pvary", "stop_gradient", *views.ANNOTATIONS}
# The rules themselves are being run, so a derivative inside one no longer matters.
_CALLS = {"jit", "remat2", *control_flow.CUSTOM_DERIVATIVES}


def constant_of(value: Value) -> Tiled | None:
    # A Python float cannot hold every 64-bit integer.
    if value.number is not None and (value.dtype.kind not in "iu" or abs(value.number) < 2**52):
        return filled(value.shape, number(value.number))
    known = value.constant is not None and not isinstance(value.constant, jax.core.Tracer)
    if not known or not constants.is_real(value.dtype) or value.dtype.itemsize > 4:
        return None
    try:
        return moves.from_numbers(np.asarray(value.constant, value.dtype))
    except NoFormulaError:
        return None


def _branch(node: Node) -> int:
    """That of `lax.platform_dependent`, if it is the same wherever the program may run."""
    branches = list(enumerate(node.params["platforms"]))
    chosen = {
        next((i for i, names in branches if names is None or platform in names), None)
        for platform in ("cpu", "cuda", jax.default_backend().replace("gpu", "cuda"))
    }
    if len(chosen) > 1 or (index := chosen.pop()) is None:
        raise UnprovedError("it computes one thing on a CPU and another on a GPU")
    return index


def _least_work(graph: Graph) -> int:
    def of(node: Node) -> int:
        return 1 + control_flow.trips(node.eqn) * min(map(_least_work, node.bodies), default=0)

    return sum(map(of, graph.nodes))


class Interpreter:
    """`matmuls` has each one that has run, with the operands that it first had."""

    def __init__(self) -> None:
        self.matmuls: dict[Node, Sequence[Tiled]] = {}
        self._work = 0

    def expect(self, *graphs: Graph) -> None:
        """Refuses at once what would be refused after all that work."""
        if self._work + sum(map(_least_work, graphs)) > MAX_WORK:
            raise UnprovedError(_TOO_LONG)

    def run(self, graph: Graph, args: Sequence[Tiled]) -> list[Tiled]:
        known = dict(zip(graph.inputs, args, strict=True))

        def read(value: Value) -> Tiled:
            return (
                known.get(value) or constant_of(value) or filled(value.shape, Unknown("an array"))
            )

        for node in graph.nodes:
            operands = list(map(read, node.inputs))
            self._work += 1 + max((len(each.pieces) for each in operands), default=0) ** 2 // 64
            if self._work > MAX_WORK:
                raise UnprovedError(_TOO_LONG)
            if node.has_effects:
                raise UnprovedError("it has side effects, which would be lost")
            try:
                results = self._node(node, operands)
            except NoFormulaError:
                results = [filled(value.shape, Unknown(node.name)) for value in node.outputs]
            known.update(zip(node.outputs, results, strict=True))
        return list(map(read, graph.sink.inputs))

    def _node(self, node: Node, args: list[Tiled]) -> list[Tiled]:
        name, params = node.name, node.params
        if any(0 in value.shape for value in node.outputs):
            raise NoFormulaError
        if name in _KEEPING:
            return args
        if private.is_logaddexp(node.eqn):
            return [apply("logaddexp", *args, dtype=node.inputs[0].dtype)]
        if name in _CALLS:
            return self.run(node.bodies[0], args)
        match name:
            case "scan":
                return self._scan(node, args)
            case "while":
                tests, consts = params["cond_nconsts"], params["body_nconsts"]
                carry = args[tests + consts :]
                while scalar_of(self.run(node.bodies[0], [*args[:tests], *carry])[0]):
                    self._work += 1
                    self.expect()
                    carry = self.run(node.bodies[1], [*args[tests : tests + consts], *carry])
                return carry
            case "cond" if 0 <= (index := scalar_of(args[0])) < len(node.bodies):
                return self.run(node.bodies[index], args[1:])
            case "unstack":
                return [
                    moves.unstacked(args[0], params["axis"], i) for i in range(len(node.outputs))
                ]
            case "split":
                starts = np.cumsum([0, *params["sizes"]]).tolist()
                return [
                    moves.window(
                        args[0], along(params["axis"], len(v.shape), 0, i).strides, v.shape
                    )
                    for i, v in zip(starts, node.outputs, strict=False)
                ]
            case "dot_general":
                self.matmuls.setdefault(node, args)
        if len(node.outputs) != 1:
            raise NoFormulaError
        return [_moved(node, args) or _computed(node, args)]

    def _scan(self, node: Node, args: list[Tiled]) -> list[Tiled]:
        consts, carries = control_flow.scan_counts(node.eqn)
        carry, steps = args[consts : consts + carries], {}
        for i in range(node.params["length"])[:: -1 if node.params["reverse"] else 1]:
            sliced = [moves.unstacked(each, 0, i) for each in args[consts + carries :]]
            results = self.run(node.bodies[0], [*args[:consts], *carry, *sliced])
            carry, steps[i] = results[:carries], results[carries:]
        return carry + [
            moves.stacked([steps[i][n] for i in sorted(steps)], value.shape, 0)
            for n, value in enumerate(node.outputs[carries:])
        ]


def _starts(array: Tiled, shape: Sequence[int], starts: Sequence[Tiled]) -> list[int]:
    """A dynamic slice is moved back until it fits."""
    limits = (n - size for n, size in zip(array.shape, shape, strict=True))
    return [min(max(scalar_of(i), 0), limit) for i, limit in zip(starts, limits, strict=True)]


def _moved(node: Node, args: list[Tiled]) -> Tiled | None:
    params, shape = node.params, node.outputs[0].shape
    match node.name:
        case "broadcast_in_dim":
            return moves.broadcast(args[0], shape, params["broadcast_dimensions"])
        case "transpose":
            return moves.broadcast(args[0], shape, np.argsort(params["permutation"]).tolist())
        case "reshape" | "squeeze" if node.name == "squeeze" or params["dimensions"] is None:
            return moves.reshaped(args[0], shape)
        case "slice" if set(params["strides"] or ()) <= {1}:
            return moves.window(args[0], params["start_indices"], shape)
        case "dynamic_slice":
            return moves.window(args[0], _starts(args[0], shape, args[1:]), shape)
        case "dynamic_update_slice":
            return moves.updated(args[0], args[1], _starts(args[0], args[1].shape, args[2:]))
        case "pad" if not any(inner for *_, inner in params["padding_config"]):
            starts = [low for low, *_ in params["padding_config"]]
            return moves.updated(moves.broadcast(args[1], shape), args[0], starts)
        case "concatenate":
            return moves.concatenated(args, shape, params["dimension"])
        case "stack":
            return moves.stacked(args, shape, params["axis"])
        case "gather":
            return indexing.gather(node, *args)
    return None


def _computed(node: Node, args: list[Tiled]) -> Tiled:
    name, params, (result,) = node.name, node.params, node.outputs
    real = result.dtype in FLOATS
    match name:
        case "iota" if jnp.issubdtype(result.dtype, jnp.integer):
            count = moves.counting(result.shape, along(params["dimension"], len(result.shape) + 1))
            return apply("convert", count, dtype=INT32, result=result.dtype)
        case "platform_index":
            return filled((), number(_branch(node)))
        case "convert_element_type":
            return apply("convert", *args, dtype=node.inputs[0].dtype, result=result.dtype)
        case "integer_pow" if real and params["y"] in (2, -1, -2):
            power = args[0] if params["y"] == -1 else apply("square", *args)
            return power if params["y"] > 0 else apply("div", filled((), ONE), power)
        case "clamp":
            low = apply("max", args[1], args[0], dtype=result.dtype)
            return apply("min", low, args[2], dtype=result.dtype)
        case "reduce_sum" if real or (result.dtype == INT32 and _are_flags(args[0])):
            return reduced("add", args[0], params["axes"])
        case "reduce_max" if real:
            return reduced("max", args[0], params["axes"])
        case "dot_general" if real and all(value.dtype in FLOATS for value in node.inputs):
            return dot(args[0], args[1], *params["dimension_numbers"])
        case "scatter" | "scatter-add" if real:
            return indexing.scatter(node, *args)
    if name not in (*elements.NAMES, "rem", "sign"):
        raise NoFormulaError
    return apply(name, *args, dtype=node.inputs[-1].dtype)


def _are_flags(array: Tiled) -> bool:
    """A sum of these cannot overflow."""
    return all(abs(elements.number_of(each.value) or 0) <= 1 for each in array.pieces)
