"""A tied table, its head and the loss, with the vocabulary and the batch split."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import te_plugin as te
from te_plugin.ops.cross_entropy import chunks

from eight_devices import collectives, needs_eight, partitioned
from helpers import CURRENT, assert_close, layers_of, normal
from losses import FUSED, by_index, mean

pytestmark = needs_eight
BATCH, TOKENS, WIDTH, WORDS = 4, 160, 16, 1024
PARAMS = jax.device_get({"table": normal(0, WORDS, WIDTH, scale=0.5), "bias": normal(1, WORDS)})
IDS = np.random.default_rng(0).integers(0, WORDS, (BATCH, TOKENS), np.int32)
ARGS = PARAMS, IDS, np.where(IDS % 2, IDS, np.roll(IDS, 1)), np.abs(normal(2, BATCH, TOKENS))
LAYOUTS = {
    "vocabulary": ({"table": P(("dp", "tp")), "bias": P(("dp", "tp"))}, P()),
    "both": ({"table": P("tp"), "bias": P("tp")}, P("dp")),
    "and the width": ({"table": P("tp", "dp"), "bias": P("tp")}, P("dp")),
    "batch and sequence": ({"table": P(), "bias": P()}, P("dp", "tp")),
}


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "FEW_LOGITS", 1)


def model(loss):
    def run(params, ids, labels, weights):
        table, placed = params["table"], {}
        if jax.typeof(ids).sharding.mesh.explicit_axes:
            placed = {"out_sharding": P(*jax.typeof(ids).sharding.spec)}
        x = jnp.sin(table.at[ids].get(**placed))
        return loss(x @ table.T + params["bias"][None, None], labels, weights)

    return run


def step_of(fn):
    def first(*args):
        total, *others = jax.tree.leaves(fn(*args))
        return jnp.square(total).sum(), others

    return jax.value_and_grad(first, has_aux=True)


def config_of(recipe):
    return {"recipe": recipe, "rules": [{"match": "table", "recipe": recipe}][: recipe != "BF16"]}


def sharded_step(swapped, how, layout, folder):
    mesh = jax.make_mesh((2, 4), ("dp", "tp"), (getattr(AxisType, how, AxisType.Auto),) * 2)
    specs, no_mesh = (LAYOUTS[layout][0], *LAYOUTS[layout][1:] * 3), how == "in_shardings"
    shardings = jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs)
    step = jax.jit(step_of(swapped), **{"in_shardings": shardings} if no_mesh else {})
    args = ARGS if no_mesh else jax.device_put(ARGS, shardings)
    with contextlib.nullcontext() if no_mesh else jax.set_mesh(mesh):
        assert layers_of(swapped, *args)["table/loss"].backend == "reference"
        compiled, program = partitioned(step, *args, folder=folder)
        return compiled(*args), collectives(program)


@pytest.mark.parametrize(
    ("how", "layout", "name", "recipe"),
    [
        *(("Auto", layout, "metrics", "BF16") for layout in LAYOUTS),
        ("Auto", "both", "shifted", CURRENT),
        ("Auto", "and the width", "each token", CURRENT),
        ("Auto", "vocabulary", "own rule", "BF16"),
        ("Explicit", "both", "one sum", "BF16"),
        ("Explicit", "both", "smoothed", CURRENT),
        ("Explicit", "batch and sequence", "z-loss", "BF16"),
        ("in_shardings", "both", "metrics", "BF16"),
        ("Auto", "both", "masked, then sliced", "BF16"),
        ("Auto", "both", "logged before the temperature", "BF16"),
        ("Auto", "vocabulary", "some words", CURRENT),
        ("Auto", "both", "a temperature for each token", "BF16"),
    ],
)
@pytest.mark.sampled
def test_the_result_is_one_devices_and_no_collective_carries_logits(
    how, layout, name, recipe, tmp_path
):
    swapped = te.swap_function(model(FUSED[name][0]), config_of(recipe))
    actual, sent = sharded_step(swapped, how, layout, tmp_path)
    assert_close(actual, jax.jit(step_of(swapped))(*ARGS), 1e-5 if recipe == "BF16" else 2e-3)
    # The table is the largest thing that may be sent, and one device's logits are five times that.
    assert 0 < max(each.elements for each in sent) <= WORDS * WIDTH


@pytest.mark.parametrize("check_vma", [False, True])
@pytest.mark.parametrize("name", ["metrics", "own rule", "focal", "logged before the temperature"])
@pytest.mark.sampled
def test_inside_shard_map(name, check_vma):
    def spread(fn):
        def local(*args):
            return jax.lax.pmean(jax.tree.leaves(fn(*args))[0], "dp")

        mesh, specs = jax.make_mesh((4,), ("dp",), (AxisType.Auto,)), (P(), *[P("dp")] * 3)
        return jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=P(), check_vma=check_vma)

    stock = model(FUSED[name][0])
    swapped = spread(te.swap_function(stock, "BF16"))
    assert layers_of(swapped, *ARGS)["table/loss"].backend == "reference"
    actual, expected = (jax.jit(step_of(fn))(*ARGS) for fn in (swapped, spread(stock)))
    assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("summed", [False, True])
@pytest.mark.sampled
def test_the_op(kind, summed):
    def ours(x, table, labels, weights):
        own = weights / weights.sum() if summed else None
        y = te.ops.linear_cross_entropy(x, table, labels, weights=own, transposed=True)
        return y if summed else mean(y, weights)

    mesh = jax.make_mesh((2, 4), ("dp", "tp"), (kind,) * 2)
    args = np.asarray(normal(3, BATCH, TOKENS, WIDTH)), PARAMS["table"], *ARGS[2:]
    shardings = [jax.NamedSharding(mesh, P(axis)) for axis in ("dp", "tp", "dp", "dp")]
    with jax.set_mesh(mesh):
        actual = jax.jit(jax.value_and_grad(ours, (0, 1)))(*jax.device_put([*args], shardings))
    stock = jax.value_and_grad(lambda x, table, y, w: mean(by_index(x @ table.T, y), w), (0, 1))
    assert_close(actual, stock(*args), 1e-5)


@pytest.mark.parametrize("how", ["Auto", "Explicit"])
@pytest.mark.sampled
def test_an_adapter_and_a_learned_temperature(how):
    def stock(p, x, labels):
        logits = (x @ p["head"] + x @ p["down"] @ p["up"]) * jnp.exp(p["heat"])
        return FUSED["one-hot"][0](logits, labels, None)

    params = {"head": PARAMS["table"].T, "down": normal(3, WIDTH, 4), "heat": jnp.float32(-0.5)}
    args = params | {"up": normal(4, 4, WORDS, scale=0.1)}, normal(5, BATCH, TOKENS, WIDTH), IDS
    specs = {"head": P(None, "tp"), "up": P(None, "tp"), "down": P(), "heat": P()}, P("dp"), P("dp")
    expected, swapped = jax.jit(step_of(stock))(*args), te.swap_function(stock, "BF16")
    with jax.set_mesh(jax.make_mesh((2, 4), ("dp", "tp"), (getattr(AxisType, how),) * 2)):
        args = jax.device_put(args, specs)
        assert "adapter" in layers_of(swapped, *args)["head/loss"].reason
        actual = jax.jit(step_of(swapped))(*args)
    assert_close(actual, expected, 1e-4)
