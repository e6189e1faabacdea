"""Through any cuts, joins and writes, each column is read from where JAX takes it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from te_plugin.ir import layouts
from te_plugin.ir.graph import Graph
from te_plugin.symbolic.columns import ColumnReader, columns_in, in_pieces

ROWS, WIDTH = (2, 1, 3), 12
# Each takes an array and a small number, and keeps the shape.
MOVES = [
    lambda x, n: jnp.roll(x, n, -1),
    lambda x, n: x[..., ::-1],
    lambda x, n: jnp.concatenate(jnp.split(x, [n], -1)[::-1], -1),
    lambda x, n: jnp.stack(jnp.unstack(x.reshape(*ROWS, 2, -1), axis=3), -1).reshape(x.shape),
    lambda x, n: x.reshape(*ROWS, 3, 4).swapaxes(3, 4).reshape(x.shape),
    lambda x, n: x[..., np.random.default_rng(n).integers(-WIDTH, WIDTH, WIDTH)],
    lambda x, n: x.at[..., 1::2].set(x[..., n : n + 6]),
    lambda x, n: x.at[..., n : n + 3].set(x[..., -1:]),
    lambda x, n: x.reshape(*ROWS, 2, 6).at[..., 1, n:].set(x[..., : 6 - n]).reshape(x.shape),
    lambda x, n: lax.dynamic_update_slice_in_dim(x, x[..., :5], 2 * n, -1),
    lambda x, n: jnp.tile(lax.dynamic_slice_in_dim(x, 2 * n, 6, -1), 2),
    lambda x, n: jnp.where(jnp.arange(WIDTH) % 4 < n - 1, x, x[..., ::-1]),
    lambda x, n: lax.complex(x[..., ::-1], x).conj().real,
]


@pytest.mark.parametrize("seed", range(2 * len(MOVES)))
def test_each_column_is_traced_to_its_source(seed):
    rng = np.random.default_rng(seed)
    picks = [seed % len(MOVES), *rng.integers(len(MOVES), size=0 if seed < len(MOVES) else 2)]
    steps = [(pick, int(rng.integers(1, 6))) for pick in picks]

    def moved(x):
        for pick, number in steps:
            x = MOVES[pick](x, number)
        return x

    x = np.broadcast_to(np.arange(WIDTH, dtype=np.float32), (*ROWS, WIDTH))
    graph = Graph(jax.make_jaxpr(moved)(x))
    (source,), (result,), rows = graph.inputs, graph.sink.inputs, layouts.numbered(ROWS)
    reader = ColumnReader({value for node in graph.nodes for value in node.outputs})
    pieces = in_pieces(np.arange(WIDTH), lambda at: reader.read(columns_in(result, rows, at)))
    assert sum(len(places) for places, _ in pieces) == WIDTH

    def computed(x):
        arrays = {source: x}
        for node in graph.nodes:
            outputs = node.run([arrays.get(value, value.constant) for value in node.inputs], {})
            arrays.update(zip(node.outputs, outputs, strict=True))
        return arrays[result], [arrays[expr.detail.name.view.value] for _, expr in pieces]

    expected, sources = jax.device_get(jax.jit(computed)(x))
    for (places, expr), array in zip(pieces, sources, strict=True):
        # It may stop early where one reshape cuts across another.
        assert expr.detail.name.view.value is source or len(steps) > 1
        found = array[0, 0, 0].ravel()[list(expr.detail.name.places)]
        np.testing.assert_array_equal(found, expected[0, 0, 0, places])
