"""The gradient of a table whose rows are looked up."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import te_plugin as te

from helpers import assert_close, layers_of, normal

WORDS, WIDTH = 50, 24
PARAMS = {"table": normal(0, WORDS, WIDTH)}
IDS = np.random.default_rng(0).integers(-2 * WORDS, 2 * WORDS, (3, 40), np.int32)
LOOKUPS = {
    "indexed": lambda table, ids: table[ids],
    "filled": lambda table, ids: jnp.take(table, ids, 0, fill_value=0.5),
    "clipped": lambda table, ids: jnp.take(table, ids, 0, mode="clip"),
    "mapped": lambda table, ids: jax.vmap(jax.vmap(lambda i: table[i]))(ids),
    "bytes": lambda table, ids: table[ids.astype(jnp.uint8)],
    "twice": lambda table, ids: table[ids] * table[ids // 2],
    "tied": lambda table, ids: jnp.sin(table[ids]) @ table.T,
}


def zipf(seed, words, tokens):
    return np.int32(np.random.default_rng(seed).zipf(1.2, tokens) % words)


def model(lookup):
    return lambda params, ids: jnp.sin(lookup(params["table"], ids)).sum()


@pytest.mark.parametrize("name", LOOKUPS)
def test_each_lookup_keeps_its_value_and_gradient_for_any_id(flash, name):
    stock = model(LOOKUPS[name])
    swapped = te.swap_function(stock, "BF16")
    first = te.explain(swapped, PARAMS, IDS).layers[0]
    assert (first.path, first.kind, first.backend) == ("table", "embedding", "cuda")
    actual, expected = (jax.jit(jax.value_and_grad(fn))(PARAMS, IDS) for fn in (swapped, stock))
    assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize("axes", [(None, 0), (0, None), (0, 0)])
@pytest.mark.parametrize("inside", [False, True])
def test_a_tied_table_under_vmap(axes, inside):
    params = {"table": normal(1, 3, WORDS, WIDTH)} if axes[0] == 0 else PARAMS

    def step(fn):
        if inside:
            return jax.vmap(jax.grad(fn), axes)(params, IDS)
        return jax.grad(lambda params: jax.vmap(fn, axes)(params, IDS).sum())(params)

    stock = model(LOOKUPS["tied"])
    assert_close(step(te.swap_function(stock, "BF16")), step(stock), 1e-5)


def test_forward_mode_still_works():
    stock = functools.partial(model(LOOKUPS["tied"]), ids=IDS % WORDS)
    actual, expected = (
        jax.jvp(fn, (PARAMS,), (PARAMS,)) for fn in (te.swap_function(stock, "BF16"), stock)
    )
    assert_close(actual, expected, 1e-5)


def test_a_frequent_word_loses_nothing_to_16_bit_sums(flash):
    layer, ids = nn.Embed(WORDS, WIDTH, dtype=jnp.bfloat16), zipf(0, WORDS, 20000)
    variables, swapped = layer.init(jax.random.key(0), ids), te.swap(layer, "BF16")
    grads = jax.jit(jax.grad(lambda v: jnp.float32(swapped.apply(v, ids)).sum()))(variables)
    np.testing.assert_array_equal(grads["params"]["embedding"][:, 0], np.bincount(ids))


def test_a_tied_heads_gradient_is_what_the_rows_are_added_into():
    step = jax.grad(te.swap_function(model(LOOKUPS["tied"]), "BF16"))
    *_, last = jax.make_jaxpr(step)(PARAMS, IDS).eqns
    assert last.params["name"] == "segment_sum" and len(last.invars) == 3


def test_a_table_with_too_few_rows_is_left_with_the_reason():
    params, ids = {"table": normal(0, 2, WIDTH)}, jax.ShapeDtypeStruct((2**14,), jnp.int32)
    entry = layers_of(te.swap_function(model(LOOKUPS["indexed"]), "BF16"), params, ids)["table"]
    assert entry.backend == "stock" and "2 rows are too few" in entry.reason
