"""Entropies, policy losses and distillation, with the logits of neither head whole."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType

import te_plugin as te
from te_plugin.ops.cross_entropy import chunks
from te_plugin.runtime.probes import posing_as

from eight_devices import collectives, needs_eight, partitioned
from helpers import (
    CURRENT,
    PER_TOKEN,
    assert_close,
    cuda_calls,
    cuda_equations,
    each_slow,
    normal,
    random_like,
)
from losses import FUSED, by_index, by_targets, entropy, mean
from machines import H100
from post_training import DISTILLATIONS, LOOK_ALIKES, POLICIES, fixed, kl, mixed

BATCH, TOKENS, WIDTH, WIDER, WORDS = 4, 50, 16, 24, 83
LOSSES = POLICIES | {name: loss for name, (loss, _) in DISTILLATIONS.items()}
QUICK = "Tunix's GRPO, with an entropy bonus", "with a hard loss"
LABELS = np.random.default_rng(0).integers(0, WORDS, (BATCH, TOKENS), np.int32)


def arguments(words=WORDS):
    params = {
        "student": normal(0, WIDTH, words, scale=0.3),
        "teacher": normal(1, words, WIDER, scale=0.3),
        "bias": normal(2, 2, words),
    }
    data = normal(3, BATCH, TOKENS, WIDTH), normal(4, BATCH, TOKENS, WIDER)
    return params, *data, jnp.abs(normal(5, BATCH, TOKENS)), LABELS


ARGS = arguments()


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "FEW_LOGITS", 1)


def model(loss, dtype=jnp.float32):
    def run(params, x, h, weights, labels):
        p, x, h = jax.tree.map(lambda a: a.astype(dtype), (params, x, h))
        teacher = jnp.einsum("vd,btd->btv", p["teacher"], h) + p["bias"][1]
        student = x @ p["student"] + p["bias"][0]
        return loss(jnp.float32(student), jnp.float32(teacher), labels, weights)

    return run


def step_of(fn, every_output=False, precision="highest"):
    """The outputs, and the gradients for a random cotangent of the first, or of each."""

    def step(*args):
        def outputs(*floats):
            leaves = jax.tree.leaves(fn(*floats, args[-1]))
            return leaves if every_output else leaves[:1], leaves

        with jax.default_matmul_precision(precision):
            y, pull_back, leaves = jax.vjp(outputs, *args[:-1], has_aux=True)
            return leaves, pull_back(random_like(5, y))

    return step


def losses_of(fn, *args):
    return {x.path: x for x in te.explain(fn, *args).layers if x.kind == "cross_entropy"}


def kernels_of(stock, recipe):
    with posing_as(H100):
        return cuda_calls(step_of(te.swap_function(stock, recipe), precision=None), *ARGS)


def assert_alike(actual, expected):
    assert any(np.any(grad) for grad in jax.tree.leaves(expected[1]))
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        largest = np.abs(np.nan_to_num(b, posinf=0, neginf=0)).max()
        np.testing.assert_allclose(a, b, 1e-4, 2e-5 * largest)


def assert_as_stock(stock, args=ARGS, around=lambda fn: fn, **options):
    swapped = te.swap_function(stock, "BF16")
    assert losses_of(around(swapped), *args)["student/loss"].backend != "stock"
    assert_alike(*(jax.jit(step_of(around(fn), **options))(*args) for fn in (swapped, stock)))


@pytest.mark.parametrize("name", [*QUICK, *each_slow(*sorted(LOSSES.keys() - QUICK))])
def test_each_spelling_gives_what_stock_gives(flash, name):
    assert_as_stock(model(LOSSES[name]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["with a hard loss", "Tunix's GRPO"])
def test_what_is_returned_beside_the_loss_has_its_gradient(flash, name):
    assert_as_stock(model(LOSSES[name]), every_output=True)


@pytest.mark.parametrize("name", [*QUICK, *each_slow(*sorted(LOSSES.keys() - QUICK))])
def test_no_logits_are_whole_and_a_weighted_sum_needs_one_sweep(name):
    stock = model(LOSSES[name], jnp.bfloat16)
    calls = kernels_of(stock, PER_TOKEN)
    # A sweep has its kernels in its loop, and again for the last chunk. A reference has its own.
    sweeps = 3 if name in POLICIES else 1 if DISTILLATIONS[name][1] else 2
    assert calls.count("te_logit_statistics") == 2 * sweeps
    sizes = {TOKENS: 256, WORDS: 1024}
    args = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct([sizes.get(n, n) for n in a.shape], a.dtype), ARGS
    )
    program = jax.jit(step_of(te.swap_function(stock, "BF16"))).lower(*args).as_text()
    shapes = re.findall(r"tensor<([\dx]+)x[a-z]", program)
    assert max(math.prod(map(int, shape.split("x"))) for shape in shapes) <= BATCH * 256 * 1024 / 4


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_are_not_taken(name):
    found = losses_of(te.swap_function(model(LOOK_ALIKES[name]), "BF16"), *ARGS)
    assert all(entry.backend == "stock" for entry in found.values())


def test_a_student_that_reads_the_teachers_logits_is_left():
    def stock(p, x, h, *_):
        teacher = fixed(h @ p["teacher"].T)
        return kl(teacher, x * entropy(teacher)[..., None] @ p["student"]).mean()

    (entry,) = losses_of(te.swap_function(stock, "BF16"), *ARGS).values()
    assert entry.backend == "stock" and "from the other's logits" in entry.reason


@pytest.mark.parametrize("name", ["safe", "forward KL", "with a hard loss"])
@pytest.mark.parametrize("head", [0, 1])
@pytest.mark.parametrize("number", [-np.inf, *each_slow(-1e30, np.nan)])
@pytest.mark.sampled
def test_logits_that_are_not_finite(flash, name, head, number):
    stock, (params, *rest) = model(LOSSES[name]), ARGS
    args = params | {"bias": params["bias"].at[head, 7].set(number)}, *rest
    actual, expected = (
        jax.jit(step_of(fn))(*args) for fn in (te.swap_function(stock, "BF16"), stock)
    )
    np.testing.assert_allclose(actual[0][0], expected[0][0], 1e-4)
    np.testing.assert_allclose(actual[1][1], expected[1][1], 1e-3, 1e-5)


def test_tokens_that_are_sliced_away_spoil_no_gradient(flash):
    params, x, h, *rest = ARGS
    assert_as_stock(model(LOSSES["shifted"]), (params, x, h.at[:, -1].set(np.nan), *rest))


def with_the_peak(z, t, y, w):
    return FUSED["maximum in the loss"][0](z, y, w)


def tied(args):
    """Three words in every four then have the same largest logit."""
    params, x, *rest = args
    bias = 3.0 * (jnp.arange(params["bias"].shape[1]) % 4 > 0) * jnp.ones((2, 1))
    return params | {"bias": bias}, x.at[::2].set(0), *rest


def test_the_largest_logits_share_their_gradient(flash):
    assert_as_stock(model(with_the_peak), tied(ARGS))


GIVEN = {
    "logits": lambda z, t, y, w: mixed(z, t, y, w),
    "logits that learn, sliced": lambda z, t, y, w: kl(t[:, 1:, 2:], z[:, 1:, 2:]).mean(),
    "targets": lambda z, t, y, w: mean(by_targets(z, t), w),
    "a mask": lambda z, t, y, w: by_index(jnp.where(t.view(jnp.int32) > 0, z, -9), y).mean(),
}


@pytest.mark.parametrize("name", GIVEN)
@pytest.mark.sampled
def test_an_array_as_large_as_the_logits(flash, name):
    def stock(p, x, given, weights, labels):
        return GIVEN[name](x @ p["student"], given, labels, weights)

    assert_as_stock(stock, (*ARGS[:2], normal(6, BATCH, TOKENS, WORDS), *ARGS[3:]))


@pytest.mark.parametrize("teacher", ["closed over", "the base of an adapter"])
@pytest.mark.sampled
def test_other_teachers(flash, teacher):
    def stock(p, x, h, weights, _):
        logits = x @ p["student"] + (h @ p["teacher"][:4].T) @ p["teacher"].T[:4]
        if teacher == "closed over":
            return mean(kl(h @ ARGS[0]["teacher"].T, logits), weights)
        return mean(kl(fixed(jnp.sin(x) @ p["student"]), logits), weights)

    assert_as_stock(stock)


@pytest.mark.parametrize(
    "around",
    [
        jax.checkpoint,
        functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable),
        lambda f: lambda p, *rest: lax.map(lambda row: f(p, *row), [a[:, None] for a in rest]),
        lambda f: lambda p, *rest: jax.vmap(lambda row: f(p, *row))([a[:, None] for a in rest]),
    ],
    ids=["remat", "dots saved", "scan", "vmap"],
)
@pytest.mark.parametrize("name", ["reverse KL", *each_slow("Tunix's GRPO, with an entropy bonus")])
@pytest.mark.parametrize("inside", [True, *each_slow(False)])
@pytest.mark.sampled
def test_under_transformations(around, name, inside):
    stock = model(LOSSES[name])
    assert_as_stock(around(stock)) if inside else assert_as_stock(stock, around=around)


@pytest.mark.parametrize("recipe", [PER_TOKEN, *each_slow(CURRENT, "Float8BlockScaling", "BF16")])
def test_in_bfloat16_and_under_fp8(flash, recipe):
    swapped = te.swap_function(model(mixed, jnp.bfloat16), recipe)
    steps = (jax.jit(step_of(fn, precision=None)) for fn in (swapped, model(mixed)))
    found = [(y, grads[0]["student"], grads[1]) for y, grads in (step(*ARGS) for step in steps)]
    assert_close(*found, 0.03 if recipe == "BF16" else 0.15)
    assert ("te_gemm" in kernels_of(model(mixed, jnp.bfloat16), recipe)) == (recipe != "BF16")


def test_a_student_that_is_close_to_its_teacher_has_an_exact_gradient(flash):
    """It is the small difference of two softmaxes, which must not be rounded first."""

    def stock(p, x, *_):
        x, w = jnp.bfloat16(x), jnp.bfloat16(p["student"])
        teacher = jnp.float32(fixed(x @ w)) + 0.003 * p["bias"][0]
        return kl(fixed(teacher), jnp.float32(x @ w)).mean()

    both = te.swap_function(stock, "BF16"), stock
    assert losses_of(both[0], *ARGS)["student/loss"].backend != "stock"
    assert_close(*(jax.jit(jax.grad(fn, 1))(*ARGS) for fn in both), 0.02)


@pytest.mark.parametrize("name", ["forward KL", *each_slow("with a hard loss")])
def test_distillation_runs_four_gemms(name):
    step = step_of(te.swap_function(model(LOSSES[name]), "BF16"))
    program = jax.jit(step).lower(*ARGS).compile().as_text()
    assert program.count(" dot(") == 2 * 4


def test_an_entropy_that_is_only_returned_leaves_the_gradient_to_the_kernels():
    def calls(loss):
        step = step_of(te.swap_function(model(loss), CURRENT), precision=None)
        with posing_as(H100):
            return [len(eqn.invars) for eqn in cuda_equations(step, *ARGS)]

    plain = calls(lambda z, t, y, w: by_index(z, y))
    assert calls(lambda z, t, y, w: (by_index(z, y), entropy(z))) == plain
    assert calls(lambda z, t, y, w: by_index(z, y) - entropy(z)) != plain


@pytest.mark.slow
def test_the_report_and_the_scale_state_have_both_heads():
    def logits(*args):
        return model(lambda z, t, y, w: (z, t))(*args)

    def scales(loss):
        return jax.tree.structure(te.init_scales(jax.grad(loss), *ARGS))

    fused, alone = (
        te.swap_function(fn, "DelayedScaling") for fn in (model(LOSSES["both learn"]), logits)
    )
    layers = {layer.path: layer for layer in te.explain(fused, *ARGS).layers}
    assert layers["student/loss"].fused_with == ("student", "teacher")
    assert (layers["student"].recipe, layers["teacher"].recipe) == ("DelayedScaling", "none")
    assert scales(fused) == scales(lambda *args: kl(*alone(*args)).mean())


@pytest.mark.slow
def test_the_monitor_sees_the_students_gradient():
    step = jax.grad(te.swap_function(model(LOSSES["reverse KL"]), CURRENT))
    (head,) = te.monitor(step, *ARGS).layers
    assert head.path == "student" and 15 < head.operands["grad"].snr_db < 60


@needs_eight
@pytest.mark.parametrize(
    ("how", "loss", "width"),
    [
        ("Auto", mixed, None),
        ("Auto", LOSSES["both learn"], "dp"),
        ("Auto", LOSSES["by hand"], None),
        ("Auto", LOSSES["TRL's GRPO, with an entropy bonus"], None),
        ("Auto", with_the_peak, None),
        ("Auto", LOSSES["some words"], None),
        ("Explicit", mixed, None),
        ("Explicit", LOSSES["clipped"], None),
    ],
)
@pytest.mark.slow
def test_on_a_mesh_no_collective_carries_logits(how, loss, width, tmp_path):
    stock, args = model(loss), tied(arguments(512))
    params = {"student": P(width, "tp"), "teacher": P("tp", width), "bias": P(None, "tp")}
    expected, swapped = jax.jit(step_of(stock))(*args), te.swap_function(stock, "BF16")
    with jax.set_mesh(jax.make_mesh((2, 4), ("dp", "tp"), (getattr(AxisType, how),) * 2)):
        args = jax.device_put(args, (params, *[P("dp")] * 4))
        assert losses_of(swapped, *args)["student/loss"].backend == "reference"
        compiled, program = partitioned(jax.jit(step_of(swapped)), *args, folder=tmp_path)
        assert_alike(compiled(*args), expected)
    # The teacher's table is the largest thing that may be sent, and a device's logits are larger.
    assert max(each.elements for each in collectives(program)) <= 512 * WIDER


@needs_eight
@pytest.mark.parametrize("how", ["Auto", *each_slow("Explicit")])
def test_given_logits_are_split_as_the_heads_are(how, tmp_path):
    def stock(p, x, given, weights, labels):
        return mean(kl(given, x @ p["student"]), weights)

    params, x, _, *rest = arguments(512)
    args = {"student": params["student"]}, x, normal(6, BATCH, TOKENS, 512), *rest
    specs = {"student": P(None, "tp")}, P("dp"), P("dp", None, "tp"), P("dp"), P("dp")
    expected, swapped = jax.jit(step_of(stock))(*args), te.swap_function(stock, "BF16")
    with jax.set_mesh(jax.make_mesh((2, 4), ("dp", "tp"), (getattr(AxisType, how),) * 2)):
        args = jax.device_put(args, specs)
        assert losses_of(swapped, *args)["student/loss"].backend == "reference"
        compiled, program = partitioned(jax.jit(step_of(swapped)), *args, folder=tmp_path)
        assert_alike(compiled(*args), expected)
    assert max(each.elements for each in collectives(program)) <= 512 * WIDTH


@needs_eight
@pytest.mark.slow
@pytest.mark.parametrize("check_vma", [True, False])
def test_inside_shard_map(check_vma):
    def spread(fn):
        mesh, specs = jax.make_mesh((4,), ("dp",), (AxisType.Auto,)), (P(), *[P("dp")] * 4)
        options = {"in_specs": specs, "out_specs": P(), "check_vma": check_vma}
        return jax.shard_map(lambda *args: lax.pmean(fn(*args), "dp"), mesh=mesh, **options)

    assert_as_stock(model(mixed), around=spread)
