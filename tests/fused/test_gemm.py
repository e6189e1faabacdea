import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import te_plugin as te
from te_plugin.runtime.probes import posing_as

from helpers import BLOCKED, CURRENT, assert_close, cuda_calls, normal, with_gradients
from machines import H100

LAST, FIRST = ((1,), (1,)), ((0,), (0,))


@pytest.mark.parametrize("recipe", BLOCKED)
def test_gemm_takes_any_rank_and_layout(backend, recipe):
    x, kernel, dy = normal(0, 2, 9, 4, 40), normal(1, 4, 40, 3, 8), normal(2, 2, 9, 24)
    quantize = functools.partial(te.ops.quantize, recipe=recipe, backend=backend)
    gemm = functools.partial(te.ops.gemm, backend=backend)

    @jax.jit
    def run(x, kernel, dy):
        rows, columns = quantize(x, flatten_axis=2, layout="both")
        w = quantize(kernel, operand="kernel", flatten_axis=2, layout="columnwise")
        grad = quantize(dy, operand="grad", layout="columnwise")
        inner, outer = ((2, 3), (0, 1)), ((0, 1), (0, 1))
        products = gemm(rows, w, inner), gemm(x, w, inner, recipe), gemm(columns, grad, outer)
        return products, [tensor.dequantize() for tensor in (rows, w, columns, grad)]

    (direct, half, outer), (rows, w, columns, grad) = run(x, kernel, dy)
    assert_close((direct, half), (np.tensordot(rows, w, 2),) * 2, 2e-3)
    # The transform pads the 18 tokens to 32, and what lands in the padding is not decoded.
    assert_close(
        outer, np.tensordot(columns, grad, ((0, 1), (0, 1))), 0.1 if "FP4" in recipe else 1e-3
    )


def test_a_tiled_kernel_serves_either_contraction(backend):
    x, kernel = normal(0, 8, 200), normal(1, 200, 136)

    @functools.partial(jax.jit, static_argnums=0)
    def run(layout):
        w = te.ops.quantize(kernel, BLOCKED[1], operand="kernel", layout=layout, backend=backend)
        return te.ops.gemm(x, w, recipe=BLOCKED[1], backend=backend)

    np.testing.assert_array_equal(run("rowwise"), run("columnwise"))
    assert_close(run("rowwise"), np.matmul(x, kernel), 0.06)


SHAPES = [
    ((40, 64), (48, 64)),
    ((7, 24), (130, 24)),
    ((1, 200), (3, 200)),
    *[((16, 32), (16, 32))] * 3,
]


@pytest.mark.parametrize(
    "recipe", [None, CURRENT, *(pytest.param(r, marks=pytest.mark.gpu) for r in BLOCKED)]
)
def test_grouped_gemm_equals_its_pairs(backend, recipe):
    lhs, rhs = (
        [normal(i + s, *pair[s], dtype=jnp.bfloat16) for i, pair in enumerate(SHAPES)]
        for s in (0, 1)
    )
    biases = [normal(9, len(b)) if i % 2 else None for i, b in enumerate(rhs)]

    @jax.jit
    def run(lhs, rhs, biases):
        if recipe:
            lhs, rhs = (
                [te.ops.quantize(x, recipe, backend=backend) for x in xs] for xs in (lhs, rhs)
            )
        ys = te.ops.grouped_gemm(lhs, rhs, [LAST] * len(lhs), biases, backend=backend)
        return ys, [[x.dequantize(jnp.float32) if recipe else x for x in xs] for xs in (lhs, rhs)]

    actual, values = run(lhs, rhs, biases)
    expected = [
        np.float64(a) @ np.float64(b).T + (0 if bias is None else np.asarray(bias))
        for a, b, bias in zip(*values, biases, strict=True)
    ]
    assert_close(actual, expected, 5e-3)
    assert {y.dtype for y in actual} == {jnp.dtype(jnp.bfloat16)}


def test_plain_grouped_gemm_has_gradients(backend):
    lhs, rhs = ([normal(s, 16, n, dtype=jnp.bfloat16) for n in (8, 24)] for s in (0, 1))
    actual = with_gradients(
        lambda *xs: te.ops.grouped_gemm(*xs, [FIRST] * 2, backend=backend), lhs, rhs
    )
    expected = with_gradients(lambda *xs: [a.T @ b for a, b in zip(*xs, strict=True)], lhs, rhs)
    assert_close(actual, expected, 5e-3)


def test_grouped_gemm_is_one_call_on_a_gpu():
    x = normal(0, 16, 16, dtype=jnp.bfloat16)
    with posing_as(H100):
        calls = cuda_calls(lambda x: te.ops.grouped_gemm([x, x[:4]], [x, x], [LAST] * 2), x)
    assert calls == ["te_concurrent_gemms"]
    assert te.ops.grouped_gemm([], [], []) == []


def test_bad_operands():
    def quantized(recipe=CURRENT, **options):
        return jax.eval_shape(lambda: te.ops.quantize(jnp.ones((32, 32)), recipe, **options))

    gemm, grouped = te.ops.gemm, te.ops.grouped_gemm
    plain, one, grad = jnp.ones((32, 32)), quantized(), quantized(operand="grad")
    mx, tiles = quantized(BLOCKED[2]), quantized(BLOCKED[1], operand="kernel")
    turned, straight = (
        quantized(BLOCKED[3], operand=o, layout="columnwise") for o in ("input", "kernel")
    )
    for call, operands, message in [
        (lambda x: grouped([x, x], [x], [LAST] * 2), [one], "lhs_list has 2, rhs_list has 1"),
        (lambda x: grouped([x], [x], [LAST], []), [one], "bias_list has 0"),
        (lambda x: grouped([x], [x], [LAST], [plain]), [one], r"Pass one of shape \(32,\)"),
        (lambda a, b: grouped([a, b], [a, b], [LAST] * 2), [one, mx], "mixed recipes"),
        (lambda a: grouped([a], [plain], [LAST]), [one], "not quantized"),
        (lambda a: grouped([a], [a], [LAST]), [grad], "E5M2 by E5M2"),
        (lambda a: grouped([a], [a], [FIRST]), [mx], "blocks of lhs run along the wrong axis"),
        (lambda a, b: gemm(a, b, LAST), [one, mx], "mixed recipes"),
        (lambda a: gemm(a, a, LAST, CURRENT), [mx], "mixed recipes"),
        (lambda a: gemm(a, a), [mx], "blocks of rhs run along the wrong axis"),
        (lambda a: gemm(a, a, LAST), [tiles], "tiles by tiles"),
        (lambda a, b: gemm(a, b, FIRST), [turned, straight], "Hadamard"),
    ]:
        with pytest.raises(ValueError, match=message):
            jax.eval_shape(call, *operands)
