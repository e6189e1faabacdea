"""A swapped norm and rotation, on every kind of mesh."""

import contextlib

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax
from jax.sharding import AxisType
from rotations import ROTATIONS, split_halves

import te_plugin as te
from te_plugin.runtime.probes import posing_as

from eight_devices import collectives, mesh_of, needs_eight, partitioned
from helpers import assert_close, layers_of, normal, pulled_back
from machines import H100

pytestmark = needs_eight
WIDTH = 32
HEADS = P("dp", "fsdp", "tp")
PARAMS = {"gain": normal(0, WIDTH) + 1, "speeds": normal(1, WIDTH // 2)}


def model(params, x, places):
    unit = x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 0.01)
    return split_halves(unit * params["gain"], places[..., None, None] * params["speeds"])


def step_of(fn):
    return jax.value_and_grad(lambda *args: jnp.sin(fn(*args)).sum(), (0, 1))


def arguments(mesh, examples=4, heads=HEADS):
    """Examples, tokens and heads are all split. The examples may share their places."""
    args = jax.device_get((PARAMS, normal(2, 4, 6, 4, WIDTH), normal(3, examples, 6)))
    specs = P(), heads, P("dp" if examples > 1 else None, "fsdp")
    return args, specs, tuple(jax.NamedSharding(mesh, spec) for spec in specs)


@pytest.mark.parametrize("examples", [1, 4])
@pytest.mark.parametrize("how", ["Auto", "Explicit", "shard_map", "unchecked", "in_shardings"])
def test_values_and_gradients(how, examples):
    mesh, no_mesh = mesh_of(getattr(AxisType, how, AxisType.Auto)), how == "in_shardings"
    whole, specs, shardings = arguments(mesh, examples)
    swapped = te.swap_function(model, "BF16")
    if how in ("shard_map", "unchecked"):
        options = {"in_specs": specs, "out_specs": HEADS, "check_vma": how == "shard_map"}
        swapped = jax.shard_map(swapped, mesh=mesh, **options)
    step = jax.jit(step_of(swapped), **{"in_shardings": shardings} if no_mesh else {})
    args = whole if no_mesh else jax.device_put(whole, shardings)
    with te.preview("h100"), contextlib.nullcontext() if no_mesh else jax.set_mesh(mesh):
        assert layers_of(swapped, *args)["gain"].fused_with == ("rotary",)
        actual = step(*args)
    assert_close(actual, jax.jit(step_of(model))(*whole), 2e-5)


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["imaginary unit", "set strided"])
@pytest.mark.parametrize("how", ["shard_map", "Explicit"])
def test_a_norm_that_comes_after(how, name):
    def after(params, x, places):
        x = ROTATIONS[name](x, places[..., None, None] * params["speeds"])
        return x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 0.01) * params["gain"]

    whole, specs, shardings = arguments(mesh := mesh_of(getattr(AxisType, how, AxisType.Auto)))
    swapped = te.swap_function(after, "BF16")
    if how == "shard_map":
        swapped = jax.shard_map(swapped, mesh=mesh, in_specs=specs, out_specs=HEADS)
    args = jax.device_put(whole, shardings)
    with te.preview("h100"), jax.set_mesh(mesh):
        assert layers_of(swapped, *args)["gain"].fused_with == ("rotary",)
        actual = jax.jit(step_of(swapped))(*args)
    assert_close(actual, jax.jit(step_of(after))(*whole), 2e-5)


@pytest.mark.parametrize("examples", [1, 4])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_each_kernel_gets_its_own_shard(kind, examples, tmp_path):
    whole, _, shardings = arguments(mesh := mesh_of(kind), examples)
    step = jax.jit(step_of(te.swap_function(model, "BF16")))
    with posing_as(H100), jax.set_mesh(mesh):
        _, program = partitioned(step, *jax.device_put(whole, shardings), folder=tmp_path)
    calls = [line for line in program.splitlines() if 'custom_call_target="te_rotary"' in line]
    assert len(calls) == 2 and all(f"f32[6,2,1,{WIDTH}]" in call for call in calls)
    assert {found.kind for found in collectives(program)} == {"all-reduce"}


def test_a_head_that_is_split_is_gathered_with_a_warning(registries):
    whole, _, shardings = arguments(mesh := mesh_of(AxisType.Auto), heads=P("dp", None, None, "tp"))
    step = jax.jit(pulled_back(te.swap_function(model, "BF16")))
    with te.preview("h100"), jax.set_mesh(mesh), pytest.warns(match="needs that dimension whole"):
        actual = step(*jax.device_put(whole, shardings))
    assert_close(actual, jax.jit(pulled_back(model))(*whole), 2e-5)
