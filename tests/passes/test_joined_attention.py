"""Attention reads queries, keys and values where one projection left them."""

import jax
import jax.numpy as jnp
import pytest
from jax import P
from jax.sharding import AxisType

import te_plugin as te
from te_plugin.runtime.probes import posing_as

from eight_devices import collectives, needs_eight, partitioned
from helpers import (
    assert_close,
    cuda_equations,
    layers_of,
    normal,
    pulled_back,
    with_gradients,
)
from machines import A100, H100

BATCH, TOKENS, HEADS, WIDTH = 2, 150, 3, 72
IN_PLACE = "q, k and v read in place"
PARAMS = {"offset": normal(0, 3 * HEADS * WIDTH, dtype=jnp.bfloat16)}
X = normal(1, BATCH, TOKENS, 3 * HEADS * WIDTH, dtype=jnp.bfloat16, scale=0.5)


def in_heads(x):
    return x.reshape(*x.shape[:2], -1, WIDTH)


def split_heads(x):
    return jnp.split(in_heads(x), 3, 2)


def by_hand(q, k, v, *, cap=None, kept=None):
    q, k, v = (y.swapaxes(1, 2) for y in (q * 0.125, k, v))
    scores = jnp.einsum("bhqd,bhkd->bhqk", q, k, preferred_element_type=jnp.float32)
    weights = jax.nn.softmax(scores if cap is None else cap * jnp.tanh(scores / cap))
    weights = weights if kept is None else jnp.where(kept, weights / 0.8, 0)
    return (weights.astype(v.dtype) @ v).swapaxes(1, 2)


def model_of(cut=split_heads, attend=jax.nn.dot_product_attention, **options):
    return lambda params, x: attend(*cut(x + params["offset"] / 4), **options)


def dropped(q, k, v):
    return by_hand(q, k, v, kept=jax.random.bernoulli(jax.random.key(0), 0.8, (TOKENS, TOKENS)))


def indexed(x):
    parts = x.reshape(*x.shape[:2], 3, HEADS, WIDTH)
    return parts[:, :, 0], parts[:, :, 1], parts[:, :, 2]


JOINED = {
    "split heads": model_of(),
    "split features": model_of(lambda x: map(in_heads, jnp.split(x, 3, -1)), is_causal=True),
    "unstacked": model_of(lambda x: jnp.unstack(x.reshape(BATCH, TOKENS, 3, -1, WIDTH), axis=2)),
    "indexed": model_of(indexed, is_causal=True, local_window_size=(40, 0)),
    "soft cap": model_of(attend=by_hand, cap=2.0),
    "dropout": model_of(attend=dropped),
}
APART = {
    "in another order": model_of(lambda x: split_heads(x)[::-1]),
    "one part twice": model_of(lambda x: [split_heads(x)[i] for i in (0, 1, 1)]),
    "of two arrays": model_of(lambda x: [*split_heads(x)[:2], split_heads(jnp.tanh(x))[2]]),
    "within each head": model_of(lambda x: jnp.split(x.reshape(BATCH, TOKENS, HEADS, -1), 3, -1)),
    "strided": model_of(lambda x: [in_heads(x)[:, :, i::3] for i in range(3)]),
    "by tokens": model_of(lambda x: jnp.split(x.reshape(BATCH, -1, HEADS, WIDTH), 3, 1)),
    "grouped heads": model_of(lambda x: jnp.split(in_heads(x), [7, 8], 2)),
    "shuffled keys": model_of(
        attend=lambda q, k, v: by_hand(q, k.swapaxes(1, 2).reshape(k.shape), v)
    ),
    "scaled values": model_of(attend=lambda q, k, v: by_hand(q, k, v * 2)),
    "keys are returned": model_of(attend=lambda q, k, v: (by_hand(q, k, v), k)),
    "lengths": model_of(key_value_seq_lengths=jnp.array([0, 99])),
}


@pytest.mark.parametrize("name", JOINED | APART)
def test_values_and_gradients(flash, name):
    model = (JOINED | APART)[name]
    swapped = te.swap_function(model, "BF16")
    layer = layers_of(swapped, PARAMS, X)["attention"]
    assert layer.backend == "cuda" and (IN_PLACE in layer.reason) == (name in JOINED)
    assert_close(with_gradients(swapped, PARAMS, X), with_gradients(model, PARAMS, X), 0.02)


def test_nothing_is_copied_apart_or_together():
    step = pulled_back(te.swap_function(model_of(), "BF16"))
    with posing_as(H100):
        forward, backward = (eqn.params["attributes"] for eqn in cuda_equations(step, PARAMS, X))
        text = jax.jit(step).trace(PARAMS, X).lower(lowering_platforms=("cuda",)).as_text()
    assert "joined" in dict(forward)["buffers"] and "joined_grad" in dict(backward)["buffers"]
    assert not [
        line
        for line in text.splitlines()
        if "xbf16>" in line and any(op in line for op in (".slice", ".concatenate", ".pad"))
    ]


@pytest.mark.parametrize(("machine", "tokens"), [(A100, 128), (H100, 2048)])
def test_cudnn_keeps_other_gpus_and_long_rows(machine, tokens):
    x = jax.ShapeDtypeStruct((1, tokens, X.shape[-1]), X.dtype)
    with posing_as(machine):
        reason = layers_of(te.swap_function(model_of(), "BF16"), PARAMS, x)["attention"].reason
    assert reason.partition(";")[0] == "cuDNN flash attention"


@needs_eight
@pytest.mark.parametrize("how", ["Auto", "Explicit", "shard_map"])
def test_each_device_keeps_its_examples_and_heads(how, tmp_path):
    def model(params, x):
        return by_hand(*jnp.unstack((x * params["gain"]).astype(x.dtype), axis=2))

    def step_of(fn):
        return jax.value_and_grad(lambda *args: jnp.square(jnp.float32(fn(*args))).sum(), (0, 1))

    whole = {"gain": normal(2, 16)}, normal(3, 8, 32, 3, 4, 16, dtype=X.dtype)
    mesh = jax.make_mesh((4, 2), ("dp", "tp"), (getattr(AxisType, how, AxisType.Auto),) * 2)
    specs, swapped = (P(), P("dp", None, None, "tp")), te.swap_function(model, "BF16")
    if how == "shard_map":
        swapped = jax.shard_map(swapped, in_specs=specs, out_specs=P("dp", None, "tp"))
    with te.preview("h100"), jax.set_mesh(mesh):
        args = jax.device_put(jax.device_get(whole), specs)
        assert IN_PLACE in layers_of(swapped, *args)["attention"].reason
        compiled, program = partitioned(jax.jit(step_of(swapped)), *args, folder=tmp_path)
        actual = compiled(*args)
    assert_close(actual, jax.jit(step_of(model))(*whole), 0.02)
    assert {found.kind for found in collectives(program)} == {"all-reduce"}
