"""An expert, a modality or a prefix may get no tokens. Every op then gives nothing, and zeros."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import te_plugin as te

import op_catalog
from helpers import normal, pulled_back


def assert_nothing_comes_of(fn, args):
    step = pulled_back(fn)
    (y, gradients), scales = jax.jit(te.with_scales(step))(te.init_scales(step, *args), *args)
    assert not np.float32(y).any()
    assert [(g.shape, g.dtype) for g in gradients] == [(x.shape, x.dtype) for x in args]
    assert not any(np.float32(g).any() for g in gradients)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(scales))


@pytest.mark.sampled
@pytest.mark.parametrize("op", ["dense", "grouped_dense", "moe"])
@pytest.mark.parametrize("recipe", op_catalog.RECIPES)
def test_ops_with_a_recipe(backend, recipe, op):
    assert_nothing_comes_of(*op_catalog.with_a_recipe(recipe, 0, jnp.bfloat16, backend)[op])


def test_ops_with_no_recipe(backend):
    for fn, args in op_catalog.with_no_recipe(0, jnp.bfloat16, backend).values():
        assert_nothing_comes_of(fn, args)


@pytest.mark.sampled
@pytest.mark.parametrize("recipe", [op_catalog.CURRENT, *op_catalog.BLOCKED])
def test_scaled_tensors(backend, recipe):
    products = functools.partial(op_catalog.quantized_products, recipe, backend=backend)
    found = jax.jit(products)(jnp.zeros((0, 64), jnp.bfloat16), normal(1, 64, 64))
    np.testing.assert_array_equal(np.float32(found.pop("wgrad")), np.zeros((64, 64)))
    assert {y.shape for y in found.values()} == {(0, 64)}
