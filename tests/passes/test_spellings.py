"""One layer is fused alike however it is spelled. The differential test checks the values."""

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType

import te_plugin as te
from te_plugin.runtime.probes import posing_as

from eight_devices import needs_eight
from helpers import (
    CURRENT,
    assert_close,
    cuda_calls,
    layers_of,
    normal,
    pulled_back,
    with_gradients,
)
from machines import H100

X = normal(0, 2, 8, 32)
PARAMS = {"gain": 1 + normal(1, 32) / 9, "up": normal(2, 32, 48) / 6, "down": normal(3, 48, 32) / 7}


def rms(x):
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def block(norm=lambda x, g: rms(x) * g, project=jnp.matmul, activation=jax.nn.silu):
    return lambda p, x: x + project(activation(project(norm(x, p["gain"]), p["up"])), p["down"])


SPELLINGS = {
    "gain by einsum": block(lambda x, g: jnp.einsum("bte,e->bte", rms(x), g)),
    "gain broadcast and transposed": block(
        lambda x, g: rms(x) * jnp.broadcast_to(g, (8, 2, 32)).transpose(1, 0, 2)
    ),
    "squares by einsum": block(
        lambda x, g: x * g / jnp.sqrt(jnp.einsum("bte,bte->bt", x, x) / 32)[..., None]
    ),
    "L2 norm times the root of the width": block(
        lambda x, g: x / jnp.linalg.norm(x, axis=-1, keepdims=True) * 32**0.5 * g
    ),
    "norm of the transpose": block(
        lambda x, g: (x.mT * lax.rsqrt((x.mT**2).mean(1, keepdims=True)) * g[:, None]).mT
    ),
    "weight times 1": block(project=lambda x, w: x @ (w * 1.0)),
    "weight times a constant": block(project=lambda x, w: x @ (w / jnp.sqrt(4.0))),
    "weight first": block(project=lambda x, w: jnp.einsum("kn,btk->nbt", w, x).transpose(1, 2, 0)),
    "flat tokens": block(project=lambda x, w: (x.reshape(16, -1) @ w).reshape(2, 8, -1)),
    "named for remat": block(
        project=lambda x, w: checkpoint_name(checkpoint_name(x, "in") @ w, "out")
    ),
    "silu by exp": block(activation=lambda x: x / (1 + jnp.exp(-x))),
    "silu by tanh": block(activation=lambda x: x * (1 + jnp.tanh(x / 2)) / 2),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_block_is_one_chain(name, backend):
    swapped = te.swap_function(SPELLINGS[name], {"recipe": CURRENT, "backend": backend})
    down = layers_of(swapped, PARAMS, X)["down"]
    assert down.fused_with == ("gain", "up", "silu")
    assert "residual in the GEMM" in down.reason
    assert_close(*(with_gradients(fn, PARAMS, X) for fn in (swapped, SPELLINGS[name])), 0.12)


@pytest.mark.parametrize("recipe", [CURRENT, "Float8BlockScaling"])
def test_a_constant_factor_on_a_weight(recipe, backend):
    def run(project):
        return with_gradients(
            te.swap_function(project, {"recipe": recipe, "backend": backend}), PARAMS["up"], X
        )

    assert_close(run(lambda w, x: x @ (w * -0.25)), run(lambda w, x: x @ w * -0.25), 1e-3)


def test_no_stock_matmul_is_left_beside_a_chain():
    for model in SPELLINGS.values():
        with posing_as(H100):
            step = jax.jit(pulled_back(te.swap_function(model, CURRENT)))
            assert cuda_calls(step, PARAMS, X).count("te_gemm") == 6
            text = step.trace(PARAMS, X).lower(lowering_platforms=("cuda",)).as_text()
        assert not [
            line
            for line in text.splitlines()
            if "contracting_dims = [" in line and "[] x []" not in line
        ]


def test_a_checkpoint_name_inside_a_chain_still_saves_its_gemm():
    def gemms(*names):
        policy = jax.checkpoint_policies.save_only_these_names(*names)
        swapped = te.swap_function(
            jax.checkpoint(SPELLINGS["named for remat"], policy=policy), CURRENT
        )
        with posing_as(H100):
            return cuda_calls(pulled_back(swapped), PARAMS, X).count("te_gemm")

    assert (gemms(), gemms("out")) == (7, 6)


@needs_eight
def test_resharding_on_an_explicit_mesh_keeps_the_chain():
    def project(x, w):
        return jnp.einsum(
            "btk,kn->btn", jax.sharding.reshard(x, P("data")), w, out_sharding=P("data")
        )

    swapped = te.swap_function(block(project=project), CURRENT)
    with jax.set_mesh(jax.make_mesh((2,), ("data",), (AxisType.Explicit,))):
        layers = layers_of(swapped, PARAMS, jax.device_put(X, P("data")))
    assert layers["down"].fused_with == ("gain", "up", "silu")


@pytest.mark.parametrize("recipe", [CURRENT, "Float8BlockScaling", "DelayedScaling"])
@pytest.mark.sampled
def test_experts_share_a_cast_and_their_activation_goes_into_the_next(recipe, backend):
    sizes = jnp.array([20, 0, 33])

    def model(p, x):
        def project(h, name):
            return lax.ragged_dot(h, p[name].astype(h.dtype), sizes)

        return project(jax.nn.silu(project(x, "gate")) * project(x, "up"), "down")

    shapes = {"gate": (3, 32, 48), "up": (3, 32, 48), "down": (3, 48, 32)}
    params = {name: normal(i, *shape) / 6 for i, (name, shape) in enumerate(shapes.items())}
    x, swapped = (
        normal(5, 64, 32, dtype=jnp.bfloat16),
        te.swap_function(model, {"recipe": recipe, "backend": backend}),
    )
    assert layers_of(swapped, params, x)["down"].fused_with == ("gate", "up", "gated silu")
    step, spoiled = pulled_back(swapped), x.at[53:].set(jnp.nan)
    actual, _ = jax.jit(te.with_scales(step))(te.init_scales(step, params, x), params, spoiled)
    assert_close(actual, with_gradients(model, params, x), 0.12)
