"""The work of the pass grows no faster than the model."""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import te_plugin as te

from expert_layers import COMBINES, DISPATCHES, MLPS, routed
from helpers import CURRENT

WIDTH, COUNT = 16, 4
FOLDERS = tuple(
    str(Path(te.__file__).with_name(name)) for name in ("ir", "layers", "passes", "symbolic")
)


def expert_layer(p, x, _):
    h = x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6) * p["gain"]
    weights, picks = lax.top_k(jax.nn.softmax(h @ p["router"]), 2)
    kernels = iter(p["experts"])
    parts = DISPATCHES["indexed"], MLPS["no gate"], COMBINES["einsum"]
    return x + routed(lambda *_: next(kernels), h, picks, weights, COUNT, *parts)


def layer_with_a_long_skip(p, x, first):
    """Each layer adds the model's input again, and all of the stream reaches the softmax."""
    return (x + jax.nn.gelu(x @ p["up"]) @ p["down"]) * p["gain"] + first


def lines_run(layer, depth):
    def model(params, first):
        x = first
        for p in params:
            x = layer(p, x, first)
        return jax.nn.softmax(x)

    def shaped(*shape):
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16)

    experts = [(COUNT, WIDTH, 24), (COUNT, 24), (COUNT, 24, WIDTH), (COUNT, WIDTH)]
    p = {"gain": shaped(WIDTH), "router": shaped(WIDTH, COUNT)}
    p |= {"up": shaped(WIDTH, 24), "down": shaped(24, WIDTH)}
    p |= {"experts": [shaped(*shape) for shape in experts]}
    count, before = 0, sys.gettrace()

    def counted(frame, event, _):
        nonlocal count
        count += event == "line"
        return counted if frame.f_code.co_filename.startswith(FOLDERS) else None

    sys.settrace(counted)
    try:
        with te.preview("h100"):
            jax.eval_shape(te.swap_function(model, CURRENT), [p] * depth, shaped(8, WIDTH))
    finally:
        sys.settrace(before)
    return count


@pytest.mark.parametrize("layer", [expert_layer, layer_with_a_long_skip])
def test_each_further_layer_takes_the_same_work(layer):
    _, few, more, most = (lines_run(layer, depth) for depth in (1, 2, 4, 6))
    assert 0 < most - more <= 1.002 * (more - few)
