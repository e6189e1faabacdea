"""Single ops on eight CPU devices, through the wrapper that the kernels go through."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType

import te_plugin as te
from te_plugin.errors import FallbackWarning
from te_plugin.runtime.probes import posing_as
from te_plugin.sharding.plans import Leaf, Signature, plan

from eight_devices import collectives, mesh_of, needs_eight, partitioned, placed
from helpers import (
    BLOCKED,
    CURRENT,
    assert_close,
    assert_identical,
    each_slow,
    error,
    normal,
    pulled_back,
)
from machines import H100

pytestmark = needs_eight

NEAREST = te.recipe.NVFP4BlockScaling(disable_stochastic_rounding=True)
RECIPES = [CURRENT, *BLOCKED[:3], NEAREST]
KINDS = [AxisType.Auto, AxisType.Explicit]
# The specs of x[batch, tokens, in] and kernel[in, out], on a mesh of 2 x 2 x 2.
PARALLEL = {
    "data": (P(("dp", "fsdp", "tp")), P()),
    "fsdp": (P(("dp", "fsdp")), P("fsdp")),
    "column": (P("dp"), P(None, "tp")),
    "row": (P("dp", None, "tp"), P("tp")),
    "sequence": (P(("dp", "fsdp"), "tp"), P("fsdp", "tp")),
}


def name_of(recipe):
    return getattr(recipe, "name", recipe)


def with_outlier(x):
    x = np.array(x)
    x[(-1,) * x.ndim] = 300
    return x


def operands(recipe):
    """As small as keeps each shard a whole number of blocks."""
    block = te.recipe.from_name(name_of(recipe)).casts.input.block_length
    size = 2 * max(block, 4)
    return with_outlier(normal(0, 8, size, size)), with_outlier(normal(1, size, size))


@pytest.mark.parametrize(
    "recipe", [*RECIPES[:2], RECIPES[3], *each_slow(*RECIPES[2::2])], ids=name_of
)
@pytest.mark.sampled
def test_every_sharding_gives_the_bytes_and_scales_of_one_device(recipe):
    x, kernel = operands(recipe)

    def cast(x, kernel):
        both = functools.partial(te.ops.quantize, recipe=recipe, layout="both")
        return both(x), both(kernel, operand="kernel")

    expected, mesh = jax.jit(cast)(x, kernel), mesh_of(AxisType.Auto)
    pairs = [placed(mesh, specs, (x, kernel)) for specs in PARALLEL.values()]
    for pair, actual in zip(pairs, jax.jit(lambda p: [cast(*x) for x in p])(pairs), strict=True):
        assert_identical(actual, expected)
        assert actual[0][0].data.sharding.is_equivalent_to(pair[0].sharding, 3)


@functools.cache
def on_one_device(recipe):
    return jax.jit(pulled_back(functools.partial(te.ops.dense, recipe=recipe)))(*operands(recipe))


@pytest.mark.parametrize("parallel", [*each_slow("data", "fsdp", "column", "row"), "sequence"])
@pytest.mark.parametrize("recipe", [*RECIPES[:3], *each_slow(*RECIPES[3:])], ids=name_of)
def test_a_projection_and_its_gradients(recipe, parallel):
    """Equal bytes leave only the order of float32 sums to differ."""
    kind = KINDS[(RECIPES.index(recipe) + list(PARALLEL).index(parallel)) % 2]
    mesh, expected = mesh_of(kind), on_one_device(recipe)

    def step(x, kernel, dy):
        y, pull_back = jax.vjp(functools.partial(te.ops.dense, recipe=recipe), x, kernel)
        return y, pull_back(jax.reshard(dy, jax.typeof(y).sharding) if mesh.explicit_axes else dy)

    with jax.set_mesh(mesh):
        dy = np.asarray(normal(99, *expected[0].shape))
        actual = jax.jit(step)(*placed(mesh, PARALLEL[parallel], operands(recipe)), dy)
    assert_close(actual, expected, 1e-6)


@pytest.mark.parametrize("recipe", [*RECIPES[:2], *each_slow(*RECIPES[2:])], ids=name_of)
def test_inside_shard_map_each_shard_is_a_projection_of_its_own(recipe):
    mesh, (x, kernel) = mesh_of(AxisType.Auto), operands(recipe)
    dense = functools.partial(te.ops.dense, recipe=recipe)
    specs = P(("dp", "fsdp")), P(None, "tp")
    by_shard = jax.shard_map(dense, mesh=mesh, in_specs=specs, out_specs=P(specs[0][0], None, "tp"))

    def in_parts(x, kernel):
        rows = jnp.split(x, mesh.shape["dp"] * mesh.shape["fsdp"])
        return jnp.block(
            [[[dense(a, b) for b in jnp.split(kernel, mesh.shape["tp"], 1)]] for a in rows]
        )

    step = jax.jit(pulled_back(by_shard))
    assert_close(step(x, kernel), jax.jit(pulled_back(in_parts))(x, kernel), 1e-6)
    assert "pmax" not in str(step.trace(x, kernel).jaxpr)


def test_inside_shard_map_a_tensor_that_the_user_casts_has_one_scale():
    mesh, (x, _) = mesh_of(AxisType.Auto), operands(CURRENT)

    def cast(x):
        return te.ops.quantize(x, CURRENT).data

    by_shard = jax.shard_map(cast, mesh=mesh, in_specs=P("dp"), out_specs=P("dp"))
    assert_identical(jax.jit(by_shard)(x), cast(x))


def test_shards_round_with_bits_of_their_own_and_without_bias():
    mesh, tile = mesh_of(AxisType.Auto), np.asarray(normal(0, 16, 64))
    x = placed(mesh, PARALLEL["data"][0], np.tile(tile, (8, 1, 1)))
    cast = jax.jit(lambda x: te.ops.quantize(x, BLOCKED[3], operand="grad").dequantize())
    rounded = np.asarray(cast(x))
    assert error(rounded.mean(0), tile) < 0.5 * error(rounded[0], tile)


@pytest.mark.parametrize(
    "recipe", ["BF16", CURRENT, BLOCKED[2], *each_slow(*BLOCKED[:2], NEAREST)], ids=name_of
)
def test_expert_parallelism(recipe):
    x, kernel = with_outlier(normal(0, 256, 128)), with_outlier(normal(1, 4, 128, 128))
    sizes, mesh = np.array([100, 0, 31, 120]), mesh_of(AxisType.Auto)
    step = jax.jit(pulled_back(lambda x, w: te.ops.grouped_dense(x, w, sizes, recipe=recipe)))
    sharded = placed(mesh, (P("dp"), P(("fsdp", "tp"))), (x, kernel))
    actual = step(*sharded)
    assert_close(actual, step(x, kernel), 1e-6)
    assert actual[1][1].sharding.is_equivalent_to(sharded[1].sharding, 3)


@pytest.mark.parametrize(
    ("kind", "recipe"),
    [
        (AxisType.Auto, CURRENT),
        (AxisType.Explicit, "BF16"),
        pytest.param(AxisType.Auto, BLOCKED[1], marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_mixture_of_experts_gives_what_one_device_gives(kind, recipe):
    picks = np.random.default_rng(0).integers(-1, 4, (4, 16, 2), np.int32)
    kernels = [normal(i, 4, 128, 128, scale=0.1) for i in range(3)]
    arrays = with_outlier(normal(3, 4, 16, 128)), normal(4, 4, 16, 2), *kernels

    @jax.jit
    def step(x, *rest):
        def loss(x, *rest):
            y = te.ops.moe(x, picks, *rest, recipe)
            return (y * normal(5, *x.shape)).sum(), y

        return jax.grad(loss, range(5), has_aux=True)(x, *rest)

    specs = P("dp"), P("dp"), P("fsdp", None, "tp"), P("fsdp", None, "tp"), P("fsdp", "tp")
    with jax.set_mesh(mesh := mesh_of(kind)):
        actual = step(*placed(mesh, specs, arrays))
    # A sum's order may move a value to the next FP8 number.
    assert_close(actual, step(*arrays), 1e-5 if recipe == "BF16" else 0.01)


def constrained_dense(recipe, spec):
    return jax.jit(
        lambda x, w: te.ops.dense(lax.with_sharding_constraint(x, spec), w, recipe=recipe)
    )


def test_an_uneven_split_is_right_and_said(registries):
    x, kernel = np.asarray(normal(0, 13, 8)), np.asarray(normal(1, 8, 8))
    with jax.set_mesh(mesh_of(AxisType.Auto)), pytest.warns(FallbackWarning, match="Pad that"):
        actual = constrained_dense(CURRENT, P(("dp", "tp")))(x, kernel)
    assert_close(actual, te.ops.dense(x, kernel), 1e-6)


def test_a_block_that_would_straddle_two_shards(registries):
    params, x = {"w": np.asarray(normal(1, 32, 32))}, np.asarray(normal(0, 32, 32))

    def swapped(fallback):
        config = {"recipe": BLOCKED[2], "fallback": fallback, "backend": "reference"}
        return jax.jit(te.swap_function(lambda params, x: x @ params["w"], config))

    sharded = placed(mesh_of(AxisType.Auto), P(None, "tp"), x)
    message = r"input \[32, 32\] is P\w*\(None, 'tp'\).*each shard a multiple of 32"
    with pytest.warns(FallbackWarning, match=message):
        assert_close(swapped("warn")(params, sharded), swapped("warn")(params, x), 1e-6)
    with pytest.raises(Exception, match=message):
        swapped("error")(params, sharded)


def test_vmap_over_a_sharded_axis():
    x, kernel = operands(CURRENT)
    step = jax.jit(pulled_back(jax.vmap(te.ops.dense, (0, None))))
    sharded = placed(mesh_of(AxisType.Auto), (P("dp", "fsdp"), P(None, "tp")), (x, kernel))
    assert_close(step(*sharded), step(x, kernel), 1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_norms_and_activations(kind):
    def layer(x, gamma, beta):
        return te.ops.activation(te.ops.layernorm(x, gamma, beta), "silu", linear=x)

    def step(*args):
        return jax.value_and_grad(lambda *args: jnp.square(layer(*args)).sum(), (0, 1, 2))(*args)

    args, mesh = (
        [np.asarray(normal(i, *s)) for i, s in enumerate([(4, 4, 8), (8,), (8,)])],
        mesh_of(kind),
    )
    with jax.set_mesh(mesh):
        actual = jax.jit(step)(*placed(mesh, [P(("dp", "fsdp"), "tp"), P(), P()], args))
    assert_close(actual, jax.jit(step)(*args), 1e-5)


def test_flash_attention_is_split_by_batch_and_head(flash, tmp_path):
    q, k, v = (
        np.asarray(normal(i, 4, 64, n, 16, dtype=jnp.bfloat16)) for i, n in enumerate((4, 2, 2))
    )
    args = q, k, v, np.asarray(normal(3, 1, 4, 64, 64, dtype=jnp.bfloat16))
    step = jax.jit(pulled_back(functools.partial(te.ops.attention, causal=True, backend="cuda")))
    specs = *[P(("dp", "fsdp"), None, "tp")] * 3, P(None, "tp")
    sharded = placed(mesh_of(AxisType.Auto), specs, args)
    compiled, program = partitioned(step, *sharded, folder=tmp_path)
    assert_close(compiled(*sharded), step(*args), 1e-2)
    assert {found.kind for found in collectives(program)} == {"all-reduce"}


@pytest.mark.parametrize("recipe", [CURRENT, *BLOCKED])
def test_the_cuda_kernels_are_given_shards(recipe, tmp_path):
    """The CPU compiler partitions the program, and only then fails to find the kernels."""
    mesh, (x, kernel) = mesh_of(AxisType.Auto), operands(recipe)
    dense = functools.partial(te.ops.dense, recipe=recipe, backend="cuda")
    step = jax.jit(jax.grad(lambda *args: jnp.square(dense(*args)).sum(), (0, 1)))
    with posing_as(H100):
        args = placed(mesh, PARALLEL["sequence"], (x, kernel))
        lowered = step.trace(*args).lower(lowering_platforms=("cuda",)).as_text()
        assert "CustomSPMDPartitioning" in lowered and "custom_call @te_" not in lowered
        _, program = partitioned(step, *args, folder=tmp_path)
    rows, width = x.size // x.shape[-1] // 8, x.shape[-1]
    casts = [line for line in program.splitlines() if "_cast" in line and "custom-call" in line]
    assert any(f"f8e4m3fn[{rows},{width}]" in line for line in casts)
    assert not any(f"[{8 * rows},{width}]" in line for line in casts)
    assert program.count('custom_call_target="te_gemm"') == 3


@pytest.mark.parametrize("seed", range(3))
def test_a_plan_uses_each_axis_once_and_only_where_it_divides(seed):
    rng, sizes = random.Random(seed), {"a": 2, "b": 3, "c": 4}
    for _ in range(300):
        dims = {name: rng.choice([1, 5, 6, 8, 24, 96]) for name in "mkn"}
        lhs, rhs, out = (Leaf("", tuple(dims[n] for n in s), tuple(s)) for s in ("mk", "nk", "mn"))
        unit = rng.choice([1, 4])

        def placement():
            axes, cut = rng.sample(list(sizes), rng.randint(0, 3)), rng.randint(0, 3)
            return tuple(axes[:cut]), tuple(axes[cut:])

        signature = Signature((lhs, rhs), (out,), (0, 1), {"k": unit}, "")
        split = plan(signature, sizes, [placement(), placement()], [placement()]).shards.split
        used = [axis for axes in split.values() for axis in axes]
        assert len(used) == len(set(used))
        for name, axes in split.items():
            pieces = np.prod([sizes[axis] for axis in axes]) * (unit if name == "k" else 1)
            assert dims[name] % pieces == 0
