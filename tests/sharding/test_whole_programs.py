"""The program that each of eight H100s would get for a whole model, beside stock's."""

import dataclasses
import functools
import math
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from exact_by_token import ExactByToken, allowing
from jax import P
from jax.sharding import AxisType

import te_plugin as te
from te_plugin.demo.parallelism import error_on
from te_plugin.demo.sharded_llama import AXES, Llama
from te_plugin.runtime.probes import posing_as

import traffic
from differential.comparison import exact_h100
from eight_devices import needs_eight, partitioned, partitioned_and_merged, placed
from helpers import CURRENT, assert_close, each_slow, layers_of, normal
from machines import like_h100

pytestmark = needs_eight
MIXTURE = Llama(experts=8)
# The sizes of the axes, and the model.
LAYOUTS = {
    "fsdp": ((8, 1, 1, 1), Llama()),
    "tensor": ((1, 1, 1, 8), Llama()),
    "context": ((1, 8, 1, 1), Llama()),
    "fsdp and sequence": ((2, 1, 1, 4), Llama(sequence_parallel=True)),
    "fsdp, context and tensor": ((2, 2, 1, 2), Llama()),
    "experts, fsdp": ((8, 1, 1, 1), MIXTURE),
    "experts, tensor": ((1, 1, 1, 8), MIXTURE),
    "experts, context": ((1, 8, 1, 1), MIXTURE),
    "experts, by expert": ((1, 1, 8, 1), MIXTURE),
    "experts, fsdp, by expert and tensor": ((2, 1, 2, 2), MIXTURE),
}
# What the other kernels read and write, in eighths of one device's. docs/distributed.md says why.
STREAMED = dict(
    zip(LAYOUTS, (1.25, 2.4, 1.25, 1.5, 1.35, 1.55, 2.15, 1.55, 1.35, 1.5), strict=True)
)
SMALL = {"width": 64, "hidden": 128, "heads": 8, "key_heads": 4, "words": 256, "tokens": 16}


def mesh_of(shape, kind=AxisType.Auto):
    return jax.make_mesh(shape, AXES, (kind,) * 4)


def program_of(loss, model, shape, folder):
    args = model.abstract(mesh := mesh_of(shape))
    step = jax.jit(jax.grad(loss), out_shardings=jax.tree.map(lambda x: x.sharding, args[0]))
    # cuDNN cannot be traced without a GPU.
    with jax.set_mesh(mesh), posing_as(like_h100(cudnn_version=None)):
        return partitioned_and_merged(step, *args, folder=folder)


@functools.cache
def program_alone(model):
    """One device's, once XLA has merged the calls that repeat each other."""
    step = jax.jit(jax.grad(te.swap_function(model.loss, "auto")))
    with tempfile.TemporaryDirectory() as folder, posing_as(like_h100(cudnn_version=None)):
        return partitioned_and_merged(step, *model.abstract(None), folder=Path(folder))[1]


def products_of(model):
    """On one device. Each weight meets each token in three GEMMs."""
    sizes = {name: math.prod(shape) for name, (shape, _) in model.layout().items() if shape[1:]}
    tokens, mlp = model.batch * model.tokens, sum(map(sizes.pop, ("gate", "up", "down")))
    dense = sum(sizes.values()) - sizes["table"] + mlp * (not model.experts)
    whole = {"dense": 3 * tokens * dense, "attention": 7 * tokens * model.tokens * model.width}
    return whole | ({"experts": 3 * 2 * tokens * mlp // model.experts} if model.experts else {})


@pytest.mark.parametrize("layout", ["fsdp", *each_slow(*list(LAYOUTS)[1:])])
def test_a_device_has_an_eighth_of_the_work_and_no_more_traffic_than_stock(layout, tmp_path):
    shape, model = LAYOUTS[layout]
    stock, _ = program_of(model.loss, model, shape, tmp_path / "stock")
    swapped = te.swap_function(model.loss, "auto")
    ours, calls = program_of(swapped, model, shape, tmp_path / "ours")
    work, whole = traffic.multiplied(calls), products_of(model)
    assert work.keys() == whole.keys()
    for kind in whole:
        assert 1 <= work[kind] / (whole[kind] / 8) <= 1.15, kind
    sent, unmerged = (traffic.received(program).total() for program in (ours, stock))
    merged = traffic.received(stock, traffic.merged(stock)).total()
    total, streamed = (
        measure(calls) / (measure(program_alone(model)) / 8)
        for measure in (traffic.causal_seconds, traffic.streamed)
    )
    amaxes, waits = traffic.amax_waits(ours)
    print(
        f"{layout}: stock {unmerged / 2**20:.0f} MiB, merged {merged / 2**20:.0f}, "
        f"auto {sent / 2**20:.0f}; all kernels {total:.3f} eighths, "
        f"casts and norms {streamed:.2f}; {amaxes} amax all-reduces, {waits} of gradients"
    )
    assert sent <= merged <= unmerged
    assert 1 <= streamed <= STREAMED[layout]
    # Devices that gather a gradient from each other agree on its scale.
    assert waits == 2 * model.sequence_parallel
    if layout == "experts, tensor" and 1.15 < total <= 1.23:
        pytest.xfail("every device repeats the work on whole rows; see docs/distributed.md")
    assert 1 <= total <= 1.15


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "recipe"),
    [
        (layout, CURRENT if i % 2 or LAYOUTS[layout][1].experts else "BF16")
        for i, layout in enumerate(LAYOUTS)
    ],
)
def test_the_gradients_are_one_devices(layout, recipe):
    shape, model = LAYOUTS[layout]
    # In bfloat16, sums in another order would flip many roundings to FP8.
    dtype = jnp.bfloat16 if recipe == "BF16" else jnp.float32
    model = dataclasses.replace(model, **SMALL, dtype=dtype)
    with te.preview("h100"):
        assert error_on(mesh_of(shape), model, recipe) <= (0.03 if recipe == "BF16" else 2e-3)


@pytest.mark.parametrize("layout", each_slow(*LAYOUTS))
def test_own_scales_that_round_nothing_give_one_devices_gradients(layout):
    (shape, model), recipe = LAYOUTS[layout], ExactByToken(fast=True)
    model = dataclasses.replace(model, **SMALL, dtype=jnp.float32)
    with exact_h100(), allowing(recipe):
        assert error_on(mesh_of(shape), model, recipe) <= 1e-5


@pytest.mark.parametrize(
    ("of_x", "of_kernel", "of_result", "reason"),
    [
        (P(), P(), P(), "large enough"),
        (P("tp"), P("tp"), P("tp"), "large enough"),
        (P(), P(None, "tp"), P(None, "tp"), "is 455, under 576) on each device"),
        (P(None, "tp"), P("tp"), P("tp"), "is 455, under 576) on each device"),
        (P("tp"), P(None, "tp"), P(None, "tp"), "is 455, under 576) on each device"),
    ],
    ids=["whole", "fsdp", "by column", "by row", "sequence"],
)
def test_auto_judges_what_one_device_multiplies(of_x, of_kernel, of_result, reason):
    def like(spec, *shape):
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=jax.NamedSharding(mesh, spec))

    mesh = mesh_of((1, 1, 1, 8), AxisType.Explicit)

    def block(params, x):
        y = jnp.matmul(x, params["up"], out_sharding=of_result)
        return jnp.matmul(jnp.sin(y), params["last"], out_sharding=P())

    params = {"up": like(of_kernel, 4096, 4096), "last": like(P(), 4096, 8)}
    with jax.set_mesh(mesh), te.preview("h100"):
        layers = layers_of(te.swap_function(block, "auto"), params, like(of_x, 16384, 4096))
    assert reason in layers["up"].reason


@pytest.mark.parametrize("spec", [P("tp"), P(None, "tp")], ids=["by word", "by width"])
@pytest.mark.parametrize("tokens", [32, 1024])
@pytest.mark.sampled
def test_a_table_that_fsdp_splits_gets_its_gradient_with_no_all_reduce(spec, tokens, tmp_path):
    def loss(params, ids, weights):
        return (params["table"][ids] * weights).sum()

    ids = jax.random.randint(jax.random.key(0), (tokens,), 0, 128)
    args = jax.device_get(({"table": normal(0, 128, 64)}, ids, normal(1, tokens, 64)))
    with jax.set_mesh(mesh := mesh_of((1, 1, 1, 8))):
        step = jax.grad(te.swap_function(loss, "BF16"))
        step = jax.jit(step, out_shardings=jax.NamedSharding(mesh, spec))
        split = placed(mesh, ({"table": spec}, P("tp"), P("tp")), args)
        compiled, program = partitioned(step, *split, folder=tmp_path)
        actual = compiled(*split)
    assert_close(actual, jax.grad(loss)(*args), 1e-6)
    assert all(kind != "all-reduce" for kind, _ in traffic.received(program))
    assert traffic.received(program).total() <= 4 * 64 * min(tokens, 128) + 4 * tokens
