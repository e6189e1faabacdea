"""Activations in the epilogues of GEMMs, and GEMMs that share a launch, in whole layers."""

import collections
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax import P
from jax.ad_checkpoint import checkpoint_name

import te_plugin as te
from te_plugin.ops.fused_matmul import hopper
from te_plugin.runtime import probes

from eight_devices import needs_eight
from helpers import CURRENT, assert_close, cuda_calls, cuda_equations, normal, pulled_back
from machines import B200, H100

BF16 = jnp.bfloat16
DELAYED = "DelayedScaling"
WIDTH, HIDDEN = 160, 352


def gated(params, x):
    gate, up = (checkpoint_name(x @ params[name], "hidden") for name in ("gate", "up"))
    return x + (jax.nn.silu(gate) * up) @ params["down"]


def biased(params, x):
    return jax.nn.gelu(x @ params["up"] + params["bias"]) @ params["down"]


def shared(params, x):
    return jnp.tanh(x @ params["gate"]).sum(-1, keepdims=True) + x @ params["up"] + params["bias"]


def arguments(tokens=208):
    shapes = {"gate": (WIDTH, HIDDEN), "up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}
    shapes["bias"] = (HIDDEN,)
    params = {k: normal(i, *s, dtype=BF16, scale=0.1) for i, (k, s) in enumerate(shapes.items())}
    return params, normal(9, 2, tokens, WIDTH, dtype=BF16)


def swapped(layer, recipe, accumulation="fast"):
    return te.swap_function(layer, {"recipe": recipe, recipe: {"accumulation": accumulation}})


def two_steps(fn, *args):
    """The second has the first one's scales."""
    step = jax.jit(pulled_back(fn))
    scaled = jax.jit(te.with_scales(step))
    first, scales = scaled(te.init_scales(step, *args), *args)
    return first, *scaled(scales, *args)


def assert_fusion_changes_little(make, *args):
    """A sum that is rounded once and not twice flips a few roundings of what follows."""
    fused = two_steps(make(), *args)
    with mock.patch.object(hopper, "MOST_PRODUCTS", 0):
        apart = two_steps(make(), *args)
    assert jax.tree.structure(fused) == jax.tree.structure(apart)
    for ours, theirs in zip(jax.tree.leaves(fused), jax.tree.leaves(apart), strict=True):
        assert ours.dtype == theirs.dtype
        assert_close(ours, theirs, 0.01) if theirs.any() else assert_close(ours + 1, theirs + 1, 0)


@pytest.mark.parametrize("recipe", [DELAYED, CURRENT])
@pytest.mark.parametrize(
    ("layer", "accumulation"),
    [(gated, "fast"), (gated, ["fast", "split", "split"]), (biased, "fast"), (shared, "fast")],
)
def test_results_and_scales_are_those_of_separate_kernels(flash, layer, accumulation, recipe):
    assert_fusion_changes_little(lambda: swapped(layer, recipe, accumulation), *arguments())


def sharded_arguments():
    mesh = jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)
    columns = P("data", "model")
    specs = {"gate": columns, "up": columns, "down": P("model", "data"), "bias": P()}, P("data")
    shardings = jax.tree.map(functools.partial(jax.NamedSharding, mesh), specs)
    return mesh, jax.device_put(arguments(), shardings)


@needs_eight
@pytest.mark.parametrize("recipe", [DELAYED, CURRENT])
@pytest.mark.parametrize("mesh_is_set", [True, False])
def test_on_a_mesh(recipe, mesh_is_set):
    mesh, args = sharded_arguments()
    with te.preview("h100"), jax.set_mesh(mesh if mesh_is_set else None):
        assert_fusion_changes_little(lambda: swapped(gated, recipe), *args)


@needs_eight
def test_an_activation_with_no_gate_gives_on_a_mesh_what_one_device_does():
    mesh, args = sharded_arguments()
    with te.preview("h100"):
        step = jax.jit(pulled_back(swapped(biased, CURRENT)))
        alone = step(*arguments())
        with jax.set_mesh(mesh):
            sharded = step(*args)
    # The layer has no use for it, so its gradient is zero.
    del alone[1][0]["gate"], sharded[1][0]["gate"]
    assert_close(sharded, alone, 0.01)


def launches(layer, recipe, wrap=lambda fn: fn, machine=H100, accumulation="fast", tokens=208):
    with probes.posing_as(machine), mock.patch.object(jax, "device_count", lambda: 1):
        step, args = pulled_back(wrap(swapped(layer, recipe, accumulation))), arguments(tokens)
        calls = cuda_calls(te.with_scales(step), te.init_scales(step, *args), *args)
    return collections.Counter(name for name in calls if "gemm" in name)


@pytest.mark.parametrize("recipe", [DELAYED, CURRENT])
@pytest.mark.parametrize(
    "policy",
    [
        jax.checkpoint_policies.everything_saveable,
        jax.checkpoint_policies.dots_saveable,
        jax.checkpoint_policies.save_only_these_names("hidden"),
    ],
    ids=["everything", "dots", "names"],
)
def test_a_policy_that_saves_the_products_repeats_no_gemm(recipe, policy):
    counts = launches(gated, recipe, functools.partial(jax.checkpoint, policy=policy))
    assert counts == {"te_activated_gemm": 2, "te_gemms": 1, "te_gemm": 4}


@pytest.mark.parametrize("change", [{"machine": B200}, {"accumulation": "split"}, {"tokens": 15}])
def test_what_our_gemm_cannot_take_runs_on_cublaslt(change):
    assert launches(gated, DELAYED, **change) == {"te_gemm": 9}


@pytest.mark.parametrize(("tokens", "fast"), [(512, 9), (528, 6)])
def test_a_long_weight_gradient_is_never_summed_fast(tokens, fast):
    with probes.posing_as(B200), mock.patch.object(jax, "device_count", lambda: 1):
        kernels = cuda_equations(pulled_back(swapped(gated, CURRENT)), *arguments(tokens))
    gemms = [dict(k.params["attributes"]) for k in kernels if k.params["target_name"] == "te_gemm"]
    assert (len(gemms), sum(each["fast_accumulation"] for each in gemms)) == (9, fast)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", [DELAYED, CURRENT])
def test_a_scan_runs_no_kernel_twice(recipe):
    def stack(params, x):
        layer = jax.checkpoint(gated, policy=jax.checkpoint_policies.dots_saveable)
        return jax.lax.scan(lambda x, own: (layer(own, x), None), x, params)[0]

    params, x = arguments()
    args = jax.tree.map(lambda w: jnp.stack([w] * 3), params), x
    step = pulled_back(swapped(stack, recipe, "split"))
    scaled, args = te.with_scales(step), (te.init_scales(step, *args), *args)
    compiled = jax.jit(scaled).lower(*args).compile().as_text()
    assert compiled.count('custom_call_target="te_gemm"') == 9
