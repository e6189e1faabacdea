"""Devices of a shard_map may take different branches, so no layer may wait for the others."""

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax
from jax.sharding import AxisType

import te_plugin as te

from eight_devices import needs_eight
from helpers import BLOCKED, CURRENT, assert_close, each_slow, normal
from losses import by_index

pytestmark = needs_eight

PARAMS = {"up": normal(0, 2, 32, 32, scale=0.2), "head": normal(1, 2, 32, 32, scale=0.2)}
X = normal(2, 64, 32)


def last_stage(p, x):
    logits = jax.nn.gelu(x @ p["up"][0]) @ p["head"][0]
    return x * by_index(logits, jnp.arange(32)).mean()


def collectives_in_branches(jaxpr, inside=False):
    for eqn in jaxpr.eqns:
        if inside and eqn.primitive.name.startswith(("pmax", "psum", "all_")):
            yield eqn.primitive.name
        for inner in jax.extend.core.jaxprs_in_params(eqn.params):
            yield from collectives_in_branches(inner, inside or eqn.primitive.name == "cond")


@pytest.mark.parametrize("swapped", ["the model", "the branch"])
@pytest.mark.parametrize("recipe", [CURRENT, "DelayedScaling", *each_slow(*BLOCKED)])
def test_a_layer_that_only_one_device_runs(recipe, swapped):
    mesh = jax.make_mesh((2,), ("stage",), (AxisType.Auto,))

    def step(swap):
        layer = jax.jit(swap(last_stage) if swapped == "the branch" else last_stage)

        def stage(p, x):
            return lax.cond(lax.axis_index("stage") == 1, layer, lambda _, x: x, p, x)

        model = jax.shard_map(stage, mesh=mesh, in_specs=P("stage"), out_specs=P("stage"))
        model = swap(model) if swapped == "the model" else model
        return jax.grad(lambda p: (model(p, X) * X).sum())

    ours = step(lambda fn: te.swap_function(fn, recipe))
    args = te.init_scales(ours, PARAMS), PARAMS
    traced = jax.jit(te.with_scales(ours)).trace(*args)
    # Checked first, since a program that hangs ends the process.
    assert not list(collectives_in_branches(traced.jaxpr.jaxpr))
    grads, _ = traced.lower().compile()(*args)
    assert_close(grads, jax.jit(step(lambda fn: fn))(PARAMS), 0.4 if "FP4" in recipe else 0.15)
