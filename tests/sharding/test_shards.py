"""What each device runs on a mesh, with vmap in the mesh's place, so that one GPU can run it."""

import functools

import jax
import jax.numpy as jnp
import pytest

import te_plugin as te
from te_plugin.ops.cast import op as casting
from te_plugin.ops.cast.types import CastRequest, ScaleInputs
from te_plugin.ops.dispatch import Device
from te_plugin.ops.matmul import op as matmul
from te_plugin.quant.scaled_tensor import LazyTranspose
from te_plugin.quant.sources import Activated, Plain

from helpers import BLOCKED, CURRENT, assert_close, assert_identical, normal, on

X = normal(0, 4, 32, 40, dtype=jnp.bfloat16).at[3, 1, 2].set(200)
BOTH = (CastRequest(True, True),)


@pytest.mark.parametrize("scale", [None, 0.0, 2.0])
def test_a_shard_is_cast_with_the_scale_of_all(backend, scale):
    rule = te.recipe.from_name(CURRENT).casts.input
    scales = (ScaleInputs(None if scale is None else jnp.float32(scale)),)

    def cast(device, x):
        source = Activated(x, x, None, "silu", x.dtype)
        return casting.cast_local(device, source, scales, rule=rule, wanted=BOTH)[0]

    by_shard = functools.partial(cast, Device({"t0": ("i",)}, backend=on(backend)))
    shards = jax.jit(jax.vmap(by_shard, axis_name="i"))(X)
    whole = jax.jit(functools.partial(cast, Device(backend=on(backend))))(X)
    assert_identical(shards.rowwise.data, whole.rowwise.data)
    assert_identical(shards.rowwise.scale_inv[0], whole.rowwise.scale_inv)
    assert scale is None or shards.amax[0] == whole.amax


def rounded(backend, recipe, x, **options):
    rule = te.recipe.from_name(recipe).casts.input
    (done,) = casting.cast(
        on(backend), Plain(x), (ScaleInputs(),), rule=rule, wanted=BOTH, **options
    )
    return done.rowwise.dequantize(), done.columnwise.dequantize()


@pytest.mark.parametrize("recipe", [CURRENT, BLOCKED[3]])
def test_a_shared_scale_is_that_of_the_whole(backend, recipe):
    cast = functools.partial(rounded, backend, recipe)
    by_shard = functools.partial(cast, axes=("i",), shared=True)
    assert_identical(jax.jit(jax.vmap(by_shard, axis_name="i"))(X), jax.jit(cast)(X))


@pytest.mark.parametrize("recipe", [CURRENT, BLOCKED[0], BLOCKED[3]])
def test_a_shard_of_a_shard_map_has_its_own_scale(backend, recipe):
    cast = functools.partial(rounded, backend, recipe)
    shards = jax.jit(jax.vmap(functools.partial(cast, axes=("i",)), axis_name="i"))(X)
    assert_identical(jax.tree.map(lambda x: x[0], shards), jax.jit(cast)(X[0]))


def test_the_amaxes_of_columns_are_pooled_over_the_rows(backend):
    rule = te.recipe.from_name(BLOCKED[0]).casts.input

    def amaxes(axes, x):
        measure = casting.MEASURE.on(on(backend))
        return axes.pooled(measure(Plain(x), (ScaleInputs(),), rule=rule, wanted=BOTH), rule)[0]

    by_shard = functools.partial(amaxes, casting.ReductionAxes(("i",), rows=("i",)))
    rows, columns = jax.jit(jax.vmap(by_shard, axis_name="i"))(X)
    whole = jax.jit(functools.partial(amaxes, casting.ReductionAxes()))(X)
    assert_identical((rows, columns[0]), whole)


@pytest.mark.parametrize("recipe", [CURRENT, BLOCKED[1]])
def test_a_gathered_kernel_is_transposed_where_it_is_used(backend, recipe):
    @jax.jit
    def products(x, kernel):
        lhs = te.ops.quantize(x, recipe, backend=backend)
        pair = te.ops.quantize(kernel, recipe, operand="kernel", layout="both", backend=backend)
        options = {"out_dtype": jnp.float32, "fast_accumulation": False}
        return [
            matmul.scaled_matmul(on(backend), lhs, rhs, None, None, **options)
            for rhs in (LazyTranspose(pair[0]), pair[1])
        ]

    assert_close(*products(normal(0, 24, 200), normal(1, 200, 270)), 1e-6)
