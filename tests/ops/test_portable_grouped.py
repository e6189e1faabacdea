"""The grouped GEMM of the GPUs other than Hopper. Hopper runs it here, posing as one of those."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import te_plugin as te
from te_plugin.ops.grouped_matmul.op import GROUPED_MATMUL
from te_plugin.ops.grouped_matmul.types import Groups, Operand, RowBias
from te_plugin.runtime.probes import posing_as
from te_plugin.runtime.registry import Call
from te_plugin.runtime.resolver import Backend

from helpers import (
    ANY_SCALES,
    BLOCKED,
    CURRENT,
    PER_TOKEN,
    assert_close,
    assert_identical,
    cuda_calls,
    cuda_equations,
    normal,
    pulled_back,
)
from machines import A100, B200, H100, L40

BF16 = jnp.bfloat16
PORTABLE = "te_portable_grouped_gemm"


def as_ampere():
    return dataclasses.replace(te.capabilities(), compute_capabilities=((8, 0),))


def groupings(rng, rows, count):
    """With empty groups, rows to spare on both sides, one group that has all, and no rows."""
    for first, used in (0, rows), (0, rows - 1), (rows // 5, rows // 2):
        ends = first + rng.multinomial(used, rng.dirichlet([0.4] * count)).cumsum()
        yield Groups(np.int32([first, *ends[:-1]]), np.int32(ends))
    yield Groups(np.zeros(count, np.int32), np.int32([0] * (count - 1) + [rows]))
    yield Groups(np.zeros(count, np.int32), np.zeros(count, np.int32))


def gathered(data, index):
    if index is None:
        return data
    return np.where(((index >= 0) & (index < len(data)))[:, None], data[index % len(data)], 0)


@pytest.mark.parametrize(
    "shape",
    [
        pytest.param((150, 3, 36, 20), id="small"),
        *(
            pytest.param(shape, marks=pytest.mark.gpu, id="x".join(map(str, shape)))
            for shape in [(1300, 5, 264, 520), (300, 70, 128, 8)]
        ),
    ],
)
@pytest.mark.parametrize(("indexed", "dtype"), [(False, BF16), (True, jnp.float32)])
@pytest.mark.parametrize("which", ["fprop", "dgrad", "wgrad"])
@pytest.mark.sampled
def test_sums_of_small_integers_are_exact(backend, which, indexed, dtype, shape):
    """Rows that no group reads hold NaN. Indexed, rows also get a bias and a second product."""
    (rows, count, k, n), rng = shape, np.random.default_rng(0)
    outer, multiply = which == "wgrad", GROUPED_MATMUL.alone(Backend(backend, as_ampere()))
    run = jax.jit(functools.partial(multiply, which=which, out_dtype=dtype, fast_accumulation=True))
    scales = np.float32([0.5, 4][: 1 + (indexed and not outer)])

    def draw(*shape):
        return rng.integers(-3, 4, (len(scales), *shape)).astype(np.float32)

    for groups in groupings(rng, rows, count):
        spare = ~np.isin(np.arange(rows), np.arange(groups.starts[0], groups.ends[-1]))
        sides = []
        for width in (k, n) if outer else (k,):
            data = draw(51 if indexed else rows, width)
            index = np.int32(rng.choice([-1, *range(50), 51], rows)) if indexed else None
            data[:, 50 if indexed else spare] = np.nan
            sides.append((data, np.where(spare, 50, index) if indexed else None))
        if not outer:
            sides.append((draw(count, k, n) if which == "fprop" else draw(count, n, k), None))
        bias = None
        if indexed and not outer:
            bias = RowBias(draw(4, n)[0], rng.integers(-1, 5, rows, np.int32))

        expected = np.zeros((count, k, n) if outer else (rows, n), np.float32)
        for p, scale in enumerate(scales):
            a, b = (gathered(data[p], index) for data, index in sides)
            for g, own in enumerate(map(slice, *groups)):
                if outer:
                    expected[g] += scale * a[own].T @ b[own]
                else:
                    expected[own] += scale * a[own] @ (b[g] if which == "fprop" else b[g].T)
        if bias:
            expected[~spare] += gathered(*bias)[~spare]
        lhs, rhs = ([Operand(index, x.astype(BF16)) for x in data] for data, index in sides)
        actual = np.float32(run(lhs, rhs, scales, groups, bias))
        np.testing.assert_array_equal(actual, np.float32(expected.astype(dtype)))


def mixture(recipe, backend, dtype=BF16, tokens=500, count=7, width=400, hidden=264):
    """A step of `te.ops.moe`, and its arguments. One expert is idle, and dropped tokens are NaN."""
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    given = {k: normal(i, count, *s, scale=s[0] ** -0.5) for i, (k, s) in enumerate(shapes.items())}
    given["biases"] = [normal(5, count, s[1], scale=0.3) for s in shapes.values()]
    picks = np.random.default_rng(0).choice([-1, 0, *range(2, count)], (tokens, 3))
    # XLA would add three shares of one bias in no fixed order.
    picks[(picks == picks[:, :1]).all(1), 2] = -1
    x, picks[::5] = np.array(normal(3, tokens, width, dtype=dtype)), -1
    x[::5] = np.nan
    given |= {"x": x, "weights": np.abs(normal(4, tokens, 3))}
    layer = functools.partial(te.ops.moe, experts=np.int32(picks), recipe=recipe, backend=backend)
    return pulled_back(lambda arrays: layer(**arrays)), given


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("recipe", "dtype"),
    [
        *((recipe, BF16) for recipe in ("BF16", CURRENT, PER_TOKEN, *BLOCKED, ANY_SCALES)),
        (CURRENT, jnp.float32),
        (CURRENT, jnp.float16),
        (PER_TOKEN, jnp.float32),
        ("MXFP8BlockScaling", jnp.float32),
        ("NVFP4BlockScaling", jnp.float16),
    ],
)
def test_a_whole_layer_agrees_with_plain_jax_and_repeats(recipe, dtype):
    """They differ only where a sum's order moves a value to the next bfloat16 or FP8 number."""
    (step, given), plain = mixture(recipe, "cuda", dtype), mixture(recipe, "reference", dtype)[0]
    with posing_as(as_ampere()):
        lowered = jax.jit(step).lower(given)
    assert PORTABLE in lowered.as_text()
    run = lowered.compile()
    actual, expected = run(given), jax.jit(plain)(given)
    assert_identical(actual, run(given))
    if recipe == "NVFP4BlockScaling":
        # Its gradients' random bits come from the data, to the last bit.
        assert_close(actual, expected, 0.35)
        actual, expected = actual[0], expected[0]
    assert_close(actual, expected, 2e-3 if recipe == "BF16" else 0.04)


@pytest.mark.parametrize("machine", [A100, L40, B200, H100], ids=["A100", "L40", "B200", "H100"])
@pytest.mark.sampled
def test_each_gpu_gets_its_kernel(machine):
    with posing_as(machine):
        calls = cuda_calls(*mixture(CURRENT, "cuda", tokens=32, width=32, hidden=16))
    kernel = "te_grouped_gemm" if machine is H100 else PORTABLE
    assert [name for name in calls if "gemm" in name] == [kernel] * 8


@pytest.mark.parametrize(
    ("recipe", "dtype"), [(CURRENT, jnp.float16), ("MXFP8BlockScaling", jnp.float32)]
)
def test_no_kernel_is_asked_to_gather_or_weight_rows_of_another_dtype(recipe, dtype):
    with posing_as(A100):
        calls = cuda_equations(*mixture(recipe, "cuda", dtype, tokens=32, width=32, hidden=32))
    casts = [eqn for eqn in calls if "cast" in eqn.params["target_name"]]
    assert casts and PORTABLE in {eqn.params["target_name"] for eqn in calls}
    for eqn in casts:
        assert not {"factor", "index"} & set(dict(eqn.params["attributes"])["buffers"].split(","))


@pytest.mark.parametrize(
    ("machine", "recipe", "dtype", "backend", "reason"),
    [
        (A100, te.recipe.BF16(), BF16, "cuda", None),
        (A100, te.recipe.BF16(), jnp.float32, "reference", "computes in bfloat16"),
        (L40, PER_TOKEN, jnp.float32, "cuda", "needs Hopper"),
        (H100, PER_TOKEN, jnp.float32, "reference", "computes in bfloat16"),
        (B200, ANY_SCALES, BF16, "cuda", "rounded to bfloat16"),
    ],
)
def test_what_it_takes(machine, recipe, dtype, backend, reason):
    call = Call((jax.typeof(jax.ShapeDtypeStruct((8, 8), dtype)),), recipe.casts or ())
    with posing_as(machine):
        choice = GROUPED_MATMUL.choose("auto", call)
    assert choice.backend.name == backend
    assert reason in choice.refusal if reason else not choice.refusal
