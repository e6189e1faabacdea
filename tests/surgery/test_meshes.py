"""The plain-JAX back end on four CPU devices, and what a GPU would be given."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType, NamedSharding

import te_plugin as te
from te_plugin.probes import posing_as

from helpers import CURRENT, assert_close, cuda_calls, layers_of, normal
from machines import H100

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs four CPU devices")

X = np.asarray(normal(0, 4, 8, 16).at[3, 1, 2].set(30))
PARAMS = {
    "norm": normal(1, 16),
    "up": normal(2, 16, 32),
    "bias": normal(3, 32),
    "down": normal(4, 32, 16),
}
SPECS = {"norm": P(), "up": P(None, "model"), "bias": P("model"), "down": P("model")}


def mlp(params, x, pin=lambda h: h, **options):
    h = x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * params["norm"]
    h = pin(jax.nn.gelu(pin(h @ params["up"] + params["bias"])))
    return x + jnp.einsum("btf,fd->btd", h, params["down"], **options)


def step_of(apply):
    return jax.value_and_grad(lambda params, x: jnp.square(apply(params, x)).sum(), (0, 1))


def run(step, *args):
    return jax.jit(te.with_scales(step))(te.init_scales(step, *args), *args)


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("data", "model"), (kind, kind))


def placed(mesh):
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), (SPECS, P("data")))
    return jax.device_put((PARAMS, X), shardings)


@pytest.mark.parametrize("recipe", [CURRENT, "DelayedScaling"])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_step_equals_that_of_one_device(kind, recipe):
    def sharded(params, x):
        if kind == AxisType.Explicit:
            return mlp(params, x, out_sharding=P("data"))
        return mlp(params, x, lambda h: lax.with_sharding_constraint(h, P("data", None, "model")))

    expected = run(step_of(te.swap_function(mlp, recipe)), PARAMS, X)
    mesh, swapped = mesh_of(kind), te.swap_function(sharded, recipe)
    with jax.set_mesh(mesh):
        args = placed(mesh)
        actual = run(step_of(swapped), *args)
        assert layers_of(swapped, *args)["down"].fused_with == ("norm", "up", "gelu")
        constraints = str(jax.make_jaxpr(swapped)(*args)).count("sharding_constraint")
    assert_close(actual, expected, 2e-3)
    assert kind == AxisType.Explicit or constraints == 2


@pytest.mark.parametrize("where", ["in the model", "in the step", "around the step"])
def test_shard_map_gives_every_device_the_same_state(where):
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))

    def by_shard(fn, in_specs=(P(), P("data")), out_specs=P("data")):  # noqa: B008
        return jax.shard_map(fn, mesh=mesh, in_specs=in_specs, out_specs=out_specs)

    swapped = te.swap_function(by_shard(mlp) if where == "in the model" else mlp, "DelayedScaling")
    step = step_of(by_shard(swapped) if where == "in the step" else swapped)
    if where == "around the step":

        def local(scales, params, x):
            (loss, grads), scales = te.with_scales(step)(scales, params, x)
            return (lax.psum(loss, "data"), grads), scales

        whole = by_shard(local, (P(), P(), P("data")), ((P(), (P(), P("data"))), P()))
        result, scales = jax.jit(whole)(te.init_scales(step, PARAMS, X), PARAMS, X)
    else:
        result, scales = run(step, PARAMS, X)
    assert_close(result, step_of(mlp)(PARAMS, X), 0.15)
    expected = run(step_of(te.swap_function(mlp, "DelayedScaling")), PARAMS, X)[1]
    assert_close(scales["default"]["up"]["input"], expected["default"]["up"]["input"], 1e-6)


def test_no_kernel_gathers_its_operands_silently():
    mesh, swapped = mesh_of(AxisType.Auto), te.swap_function(mlp, CURRENT)
    by_shard = jax.shard_map(swapped, mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data"))
    with posing_as(H100):
        layer = layers_of(swapped, *placed(mesh))["up"]
        assert cuda_calls(step_of(by_shard), PARAMS, X).count("te_gemm") == 6
    assert layer.backend == "reference"
    assert "one device's arrays" in layer.reason
