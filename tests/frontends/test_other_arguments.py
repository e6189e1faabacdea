"""`te.swap_function` takes the weights in a function's other arguments too."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import te_plugin as te
from te_plugin.errors import FallbackWarning

from helpers import (
    CURRENT,
)
from launched import DELAYED
from small_mlps import DCT, GRADS, MLP, STACKED, X, mlp, routed

pytestmark = pytest.mark.usefixtures("keeps_compiled")


@pytest.mark.parametrize("recipe", [CURRENT, DELAYED])
def test_swap_function_finds_the_weights_in_other_arguments(recipe):
    def gap(p, x, reference):
        return jnp.abs(mlp(p, x) - mlp(reference, x)).max()

    swapped = te.swap_function(gap, recipe)
    assert jax.jit(swapped)(MLP, X, reference=MLP) == 0 == jax.jit(lambda p: swapped(p, X, p))(MLP)
    paths = [layer.path for layer in te.explain(swapped, MLP, X, GRADS).layers]
    assert paths == ["up", "down", "reference/up", "reference/down"]


def test_a_reference_model_has_its_experts_taken_too():
    def model(p, x):
        return routed(p, x + jnp.tanh(x @ p["in"]), None)

    gap = te.swap_function(lambda p, x, old: jnp.abs(model(p, x) - model(old, x)).max(), CURRENT)
    params = {**STACKED, "router": DCT[:, :2], "in": DCT}
    assert jax.jit(gap)(params, X, params) == 0


def test_a_stored_scale_state_may_lack_those():
    swapped = te.swap_function(lambda p, x, teacher: (mlp(p, x) * mlp(teacher, x)).sum(), DELAYED)
    scales = te.init_scales(step := jax.grad(swapped), MLP, X, GRADS)
    stored = {"default": {path: scales["default"][path] for path in MLP}}
    with pytest.warns(FallbackWarning, match="no entry for the layer 'teacher/"):
        grads, _ = jax.jit(te.with_scales(step))(stored, MLP, X, GRADS)
    assert all(np.isfinite(g).all() for g in grads.values())
