"""Gathers and scatters of whole rows, and what their indices are known to be."""

import itertools
import math
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.lax import GatherScatterMode
from jaxtyping import Array, Bool, Float, Int32

from te_plugin.ir import views
from te_plugin.ir.custom_passes import both_passes
from te_plugin.ir.graph import Node, Value
from te_plugin.ops.arguments import as_index
from te_plugin.quant.sources import FLOATS

_MODES = GatherScatterMode.CLIP, GatherScatterMode.FILL_OR_DROP, GatherScatterMode.PROMISE_IN_BOUNDS
# Several rules ask about one custom_vjp, and each answer takes a trace.
_proved = weakref.WeakKeyDictionary[Node, bool]()


class Picks(NamedTuple):
    """The table's row that each row `read`, and the one that its gradient is `returned` to, or -1.

    They differ where JAX clamps an index, and drops its gradient. A `spoiled` row is NaN.
    """

    read: Int32[Array, " rows"]
    returned: Int32[Array, " rows"]
    spoiled: Bool[Array, " rows"] | None


class RowGather(NamedTuple):
    """A gather, or a custom_vjp that is proved to be one in both passes."""

    node: Node

    @property
    def mode(self) -> GatherScatterMode:
        plain = self.node.name == "gather"
        return self.node.params["mode"] if plain else GatherScatterMode.PROMISE_IN_BOUNDS

    @property
    def table(self) -> Value:
        return self.node.inputs[0]

    @property
    def indices(self) -> Value:
        return self.node.inputs[1]

    @property
    def fill(self) -> float | None:
        """What an index outside the table gives, or None if it is clamped."""
        if self.mode != GatherScatterMode.FILL_OR_DROP:
            return None
        given = self.node.params["fill_value"]
        return math.nan if given is None else float(given)

    @property
    def has_plain_fill(self) -> bool:
        return not self.fill or math.isnan(self.fill)

    def picks(self, indices: Array) -> Picks:
        ids = indices[..., 0].ravel() if self.node.name == "gather" else indices
        rows = self.table.shape[0]
        returned = as_index(ids, rows, self.mode == GatherScatterMode.CLIP)
        read = as_index(ids, rows, self.fill is None)
        return Picks(read, returned, read < 0 if self.fill else None)

    def as_one_index(
        self, table: Float[Array, "rows width"], indices: Array
    ) -> tuple[Float[Array, "more width"], Int32[Array, " picks"]]:
        """A table and an index for both passes. A clamped index gets a row with no gradient."""
        read, returned, _ = self.picks(indices)
        edges = lax.stop_gradient(jnp.stack([table[0], table[-1]]))
        return jnp.concatenate([table, edges]), jnp.where(
            read == returned, read, len(table) + (read > 0)
        )


def row_gather(node: Node | None) -> RowGather | None:
    """If it takes whole rows of a float matrix."""
    if node and node.name == "custom_vjp_call":
        return RowGather(node) if _permutes_rows(node) else None
    if node is None or node.name != "gather":
        return None
    numbers, (table, indices) = node.params["dimension_numbers"], node.inputs
    if len(table.shape) != 2 or node.params["slice_sizes"] != (1, table.shape[1]):
        return None
    # A mapped dynamic_slice has an index for the width too, which clipping turns into 0.
    clips = node.params["mode"] == GatherScatterMode.CLIP
    addressed = (*numbers.start_index_map,) in ((0,), (0, 1) if clips else None)
    in_order = min(numbers.offset_dims, default=-1) == len(indices.shape) - 1
    plain = not numbers.operand_batching_dims and node.params["mode"] in _MODES
    return RowGather(node) if addressed and in_order and plain and table.dtype in FLOATS else None


def scatters_rows(node: Node) -> bool:
    """Whether it sets, or adds to, whole rows of a float matrix."""
    if node.name not in ("scatter", "scatter-add"):
        return False
    numbers, (table, indices, rows) = node.params["dimension_numbers"], node.inputs
    whole = len(table.shape) == 2 and rows.shape == (*indices.shape[:-1], table.shape[1])
    dims = numbers.update_window_dims, numbers.inserted_window_dims
    by_row = tuple(map(tuple, dims)) == ((len(rows.shape) - 1,), (0,))
    addressed = (*numbers.scatter_dims_to_operand_dims,) == (0,)
    plain = not numbers.operand_batching_dims and node.params["mode"] in _MODES
    return whole and by_row and addressed and plain and table.dtype in FLOATS


def _unwrapped(select: Node) -> Value | None:
    """x, if this is where(x < 0, anything, x): how indexing counts from the end."""
    if select.name != "select_n" or len(select.inputs) != 3:
        return None
    test, x = select.inputs[0].producer, select.inputs[1]
    wraps = test and test.name == "lt" and test.inputs[0] is x and test.inputs[1].number == 0
    return x if wraps else None


def _same_integers(value: Value, limit: int) -> Iterator[Value]:
    """Itself, and the values behind it that hold the same integers if those are in range(limit)."""
    while jnp.issubdtype(value.dtype, jnp.integer) and jnp.iinfo(value.dtype).max >= limit - 1:
        yield value
        if (node := value.producer) is None:
            earlier = value.outer
        elif node.name in ("convert_element_type", "rev", "stop_gradient"):
            earlier = node.inputs[0]
        else:
            earlier = step.operand if (step := views.step_of(node)) else _unwrapped(node)
        if earlier is None or earlier.size != value.size:
            return
        value = earlier


def is_permutation(index: Value) -> bool:
    """Whether it is proved to hold each of range(size) once, in whatever order and shape."""
    sources, size = list(_same_integers(index, index.size)), index.size
    if not sources or (node := sources[-1].producer) is None:
        return False
    if node.name == "iota":
        return sources[-1].shape[node.params["dimension"]] == size
    if node.name == "sort":
        return is_permutation(node.inputs[node.outputs.index(sources[-1])])
    if node.name not in ("gather", "scatter"):
        return False
    # A permutation of a vector's entries, each of which is read or written once.
    vector, places = node.inputs[:2]
    one_each = vector.shape == (size,) and places.size == size and places.shape[-1] == 1
    entries = vector if node.name == "gather" else node.inputs[2]
    return one_each and entries.size == size and is_permutation(places) and is_permutation(entries)


def _same_vectors(index: Value) -> list[Value]:
    """Those of `_same_integers` that also have them in the same order."""
    found = []
    for value in itertools.takewhile(
        lambda v: v.size in v.shape, _same_integers(index, index.size)
    ):
        found.append(value)
        if value.producer and value.producer.name == "rev":
            break
    return found


def _inverts(index: Value, permutation: Value) -> bool:
    """Whether it is the argsort of the permutation, or a count that is scattered by it."""
    sources = _same_vectors(index)
    if not sources or not (node := sources[-1].producer) or len(sources[-1].shape) != 1:
        return False
    if node.name == "sort" and node.outputs[1:] == sources[-1:]:
        places, entries = node.inputs
    elif node.name == "scatter" and node.inputs[1].shape == (index.size, 1):
        places, entries = node.inputs[1:]
    else:
        return False
    counts = any(
        v.producer and v.producer.name == "iota" and len(v.shape) == 1
        for v in _same_vectors(entries)
    )
    return counts and entries.shape == (index.size,) and permutation in _same_vectors(places)


def _index_into(table: Value, rows: Value) -> Value | None:
    """The index by which `rows` are taken from the table. Only values count here, not gradients."""
    while (node := rows.producer) and node.name == "custom_vjp_call" and len(node.outputs) == 1:
        rows = node.bodies[0].sink.inputs[0]
    if not (gather := row_gather(node)) or gather.indices.shape != (table.shape[0], 1):
        return None
    source: Value | None = gather.table
    while source and source is not table:
        source = source.outer
    return gather.indices if source else None


def _has_the_rules_of_a_gather(node: Node) -> bool:
    if not (passes := both_passes(node, 0)) or any(n.has_effects for n in passes.all_nodes()):
        return False
    (table, order, cotangent), (rows, gradient) = passes.inputs, passes.sink.inputs
    forward, backward = _index_into(table, rows), _index_into(cotangent, gradient)
    return bool(
        forward and backward and order in _same_vectors(forward) and _inverts(backward, order)
    )


def _permutes_rows(node: Node) -> bool:
    """Whether a custom_vjp is x[order] for a permutation, with dy[its inverse] as the gradient."""
    if (len(node.inputs), len(node.outputs)) != (2, 1) or node.has_effects:
        return False
    (table, order), rows = node.inputs, node.outputs[0]
    if len(table.shape) != 2 or order.shape != table.shape[:1] or rows.shape != table.shape:
        return False
    if node not in _proved:
        index = _index_into(table, rows)
        permutes = index and order in _same_vectors(index) and is_permutation(order)
        _proved[node] = bool(permutes) and _has_the_rules_of_a_gather(node)
    return _proved[node]
