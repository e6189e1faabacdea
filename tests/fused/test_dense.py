import concurrent.futures
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import te_plugin as te
from te_plugin.runtime.probes import posing_as

import oracle
from helpers import (
    CURRENT,
    DTYPES,
    assert_close,
    assert_identical,
    cuda_calls,
    cuda_equations,
    error,
    normal,
    pulled_back,
    random_like,
    with_gradients,
)
from machines import H100

SPLIT = te.recipe.Float8CurrentScaling(accumulation="split")
# The output's own rounding; in float32, the FP8 tensor cores' 14-bit partial sums.
TIGHT = {"bfloat16": 3e-3, "float16": 6e-4, "float32": 4e-4}


def operands(m, k, n, dtype=jnp.bfloat16):
    return normal(0, m, k, dtype=dtype), normal(1, k, n, scale=k**-0.5), normal(2, n)


def check_dense(backend, arrays, recipe=SPLIT, grad_dtype=oracle.E5M2):
    actual = with_gradients(
        functools.partial(te.ops.dense, recipe=recipe, backend=backend), *arrays
    )
    dtype = arrays[0].dtype.type
    x, kernel, bias = arrays
    expected = oracle.dense(x, kernel, bias.astype(dtype), random_like(99, actual[0]), grad_dtype)
    assert_close(actual, expected, TIGHT[x.dtype.name])
    assert [g.dtype for g in (actual[0], *actual[1])] == [a.dtype for a in (x, *arrays)]
    return actual


@pytest.mark.parametrize("dtype", DTYPES)
def test_dense_matches_fake_quantization_tightly_and_full_precision_loosely(backend, dtype):
    arrays = operands(160, 96, 208, dtype)
    actual = check_dense(backend, arrays)
    exact = with_gradients(lambda x, w, b: (x @ w + b).astype(dtype), *arrays)
    assert_close(actual, exact, 0.08)
    assert error(actual[0], exact[0]) > 0.01


@pytest.mark.parametrize("shape", [(1, 712, 40), (50, 712, 24), (5743, 24, 17), (3, 8, 50257)])
def test_awkward_shapes(backend, shape):
    check_dense(backend, operands(*shape))


def test_all_e4m3(backend):
    recipe = te.recipe.Float8CurrentScaling(fp8_format="E4M3", accumulation="split")
    check_dense(backend, operands(64, 32, 48), recipe, oracle.E4M3)


@pytest.mark.parametrize("shape", [(0, 8, 16), (4, 0, 16), (4, 8, 0)])
def test_empty_operands(backend, shape):
    m, k, n = shape
    arrays = normal(0, m, k), normal(1, k, n), normal(2, n)
    actual = with_gradients(functools.partial(te.ops.dense, backend=backend), *arrays)
    expected = with_gradients(lambda x, w, b: x @ w + b, *arrays)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-6), actual, expected)


@pytest.mark.parametrize("shape", [(0, 8, 16), (4, 0, 16), (4, 8, 0)])
def test_empty_operands_trace_for_a_gpu(shape):
    arrays = normal(0, *shape[:2]), normal(1, *shape[1:])
    with posing_as(H100):
        _, grads = jax.eval_shape(pulled_back(te.ops.dense), *arrays)
    assert [grad.shape for grad in grads] == [x.shape for x in arrays]


@pytest.mark.parametrize("bad", [np.inf, np.nan])
@pytest.mark.parametrize("where", [0, 1, 2])
def test_non_finite_operands_stay_visible(backend, where, bad):
    arrays = [normal(0, 16, 32), normal(1, 32, 16), normal(2, 16, 16)]
    arrays[where] = arrays[where].at[1, 2].set(bad)
    y, pull_back = jax.vjp(functools.partial(te.ops.dense, backend=backend), *arrays[:2])
    finite = [bool(np.isfinite(x).all()) for x in (y, *pull_back(arrays[2]))]
    assert finite == [[False, True, False], [False, False, True], [True, False, False]][where]


@pytest.mark.parametrize("sizes", [(0, 1), (1e-38, 1), (1e38, 1e-4), (1e-38, 1e-38), (1e38, 0)])
def test_extreme_operands_give_no_nan(backend, sizes):
    x, kernel = (jnp.full((16, 16), size, jnp.float32) for size in sizes)
    y, pull_back = jax.vjp(functools.partial(te.ops.dense, backend=backend), x, kernel)
    assert not any(np.isnan(out).any() for out in (y, *pull_back(normal(0, 16, 16, scale=1e-3))))


@pytest.mark.parametrize(
    ("shapes", "dims"),
    [
        (((2, 5, 16), (16, 3, 8)), ((2,), (0,))),
        (((6, 4, 8), (4, 8, 16)), ((1, 2), (0, 1))),
        (((16, 6), (24, 16)), ((0,), (1,))),
        (((4, 6, 8), (8, 5, 4)), ((2, 0), (0, 2))),
        (((16,), (16,)), ((0,), (0,))),
    ],
)
def test_any_contraction(backend, shapes, dims):
    x, kernel = normal(0, *shapes[0]), normal(1, *shapes[1])
    expected = np.tensordot(*(oracle.fake_quantized(a, oracle.E4M3) for a in (x, kernel)), dims)
    quantize = functools.partial(te.ops.quantize, backend=backend)
    gemm = functools.partial(te.ops.gemm, contracting_dims=dims, backend=backend)
    results = jax.jit(
        lambda x, kernel: (
            gemm(x, kernel, recipe=SPLIT),
            gemm(quantize(x), quantize(kernel, flatten_axis=1, layout="columnwise")),
            gemm(quantize(x, layout="columnwise"), kernel, recipe=SPLIT),
        )
    )(x, kernel)
    assert_close(results, (expected,) * 3, 1e-3)
    gradients = with_gradients(functools.partial(gemm, recipe=CURRENT), x, kernel)[1]
    assert_close(
        gradients, with_gradients(functools.partial(jnp.tensordot, axes=dims), x, kernel)[1], 0.15
    )


def test_gemm_without_a_recipe_is_the_plain_product():
    x, kernel = normal(0, 4, 8), normal(1, 8, 3)
    assert_identical(te.ops.gemm(x, kernel), x @ kernel)


OPS = {
    "dense": lambda x, w, backend: te.ops.dense(x, w, w[0], backend=backend),
    "layernorm": lambda x, w, backend: te.ops.layernorm(x, w[0], w[1], backend=backend),
    "rmsnorm": lambda x, w, backend: te.ops.rmsnorm(x, w[0], backend=backend),
    "activation": lambda x, w, backend: te.ops.activation(x, linear=w, backend=backend),
}


@pytest.mark.parametrize("name", [*OPS, "quantize"])
def test_one_and_two_vmaps_equal_a_loop(backend, name):
    def one(x, w):
        if name == "quantize":
            return te.ops.gemm(
                te.ops.quantize(x, backend=backend), w, recipe=CURRENT, backend=backend
            )
        return pulled_back(functools.partial(OPS[name], backend=backend))(x, w)

    xs = normal(0, 2, 3, 16, 16) * jnp.float32([1, 100, 0.01])[:, None, None]
    ws = normal(1, 2, 16, 16)
    once = jax.jit(jax.vmap(one, (0, None)))(xs[1], ws[1])
    twice = jax.jit(jax.vmap(jax.vmap(one, (0, None))))(xs, ws)
    for i, j in np.ndindex(2, 3):
        expected = jax.jit(one)(xs[i, j], ws[i])
        assert_close(jax.tree.map(lambda y: np.asarray(y)[i, j], twice), expected, 1e-5)  # noqa: B023
        if i == 1:
            assert_close(jax.tree.map(lambda y: np.asarray(y)[j], once), expected, 1e-5)  # noqa: B023


def test_dots_saveable_recomputes_no_gemm():
    def count(policy):
        layer = jax.checkpoint(lambda x, w: jnp.sin(te.ops.dense(x, w)), policy=policy)
        with posing_as(H100):
            return cuda_calls(pulled_back(layer), *operands(32, 32, 32)[:2]).count("te_gemm")

    assert count(None) == 4
    assert count(jax.checkpoint_policies.dots_saveable) == 3
    assert count(jax.checkpoint_policies.dots_with_no_batch_dims_saveable) == 3


@pytest.mark.gpu
@pytest.mark.parametrize("which", range(3))
def test_each_accumulation_setting_reaches_its_gemm(which):
    def results(accumulation):
        recipe = te.recipe.Float8CurrentScaling(accumulation=accumulation)
        dense = functools.partial(te.ops.dense, recipe=recipe, backend="cuda")
        y, gradients = with_gradients(dense, *operands(1024, 1024, 1024, jnp.float32)[:2])
        return y, *gradients

    fast = results(["fast" if i == which else "split" for i in range(3)])
    differences = [error(a, b) for a, b in zip(fast, results("split"), strict=True)]
    assert [0 < d < 0.02 for d in differences] == [i == which for i in range(3)]


@pytest.mark.gpu
def test_threads_and_repeats_give_the_same_bits():
    step = jax.jit(pulled_back(functools.partial(te.ops.dense, backend="cuda")))
    problems = [operands(512 + 16 * (i % 4), 256, 384) for i in range(16)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda arrays: step(*arrays), problems))
    assert_identical(results, [step(*arrays) for arrays in problems])


@pytest.mark.gpu
def test_kernels_run_inside_a_command_buffer():
    step = jax.jit(pulled_back(functools.partial(te.ops.dense, backend="cuda")))
    x, kernel, bias = operands(256, 256, 256)
    lowered = step.lower(x, kernel, bias)
    options = {
        "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL",
        "xla_gpu_graph_min_graph_size": 1,
    }
    recorded, plain = (
        lowered.compile(options),
        lowered.compile({"xla_gpu_enable_command_buffer": ""}),
    )
    for size in (1, 100, 0.01):
        assert_identical(recorded(x * size, kernel, bias), plain(x * size, kernel, bias))


def test_bad_operands():
    x = normal(0, 4, 8)
    grad = te.ops.quantize(x, operand="grad")
    for call, message in [
        (lambda: te.ops.gemm(grad, grad, ((1,), (1,))), "E5M2 by E5M2"),
        (lambda: te.ops.gemm(grad, x.T), "Pass recipe="),
        (lambda: te.ops.dense(x, x), r"\(8,\) of \(4, 8\), and \(4,\) of \(4, 8\)"),
        (lambda: te.ops.gemm(x, x, ((2,), (0,))), "distinct axes from -2 to 1"),
        (lambda: te.ops.dense(x, x.T, x[0]), r"Pass one of shape \(4,\)"),
        (lambda: te.ops.dense(x, x.T, recipe="DelayedScaling"), "name="),
        (lambda: te.ops.dense(x, x.T, recipe="auto"), "Name a recipe"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("mapped", ["a", "b", "gain"])
def test_what_a_vmap_shares_gets_its_gradient_once(mapped):
    """The chain has results that depend on the mapped weight, and results that do not."""

    def block(params, x):
        h = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * params["gain"]
        return x + jnp.sin(h @ params["a"]) + jnp.cos(h @ params["b"])

    params = {"a": normal(0, 32, 32) / 8, "b": normal(1, 32, 32) / 8, "gain": normal(2, 32)}
    params[mapped] = jnp.stack([params[mapped], -params[mapped], params[mapped] / 2])
    axes = {name: 0 if name == mapped else None for name in params}, None

    def grads(fn):
        total = jax.grad(lambda *args: jnp.square(jax.vmap(fn, axes)(*args)).sum(), (0, 1))
        return jax.jit(total)(params, normal(3, 64, 32))

    assert_close(grads(te.swap_function(block, "Float8CurrentScaling")), grads(block), 0.15)


def normed_mlp(params, x):
    h = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)
    return x + jax.nn.gelu(h @ params["up"]) @ params["down"]


MLP_ARGS = {"up": normal(0, 32, 48), "down": normal(1, 48, 32)}, normal(2, 64, 32)


def test_the_backward_pass_keeps_one_layout_of_each_input_and_weight():
    _, pull_back = jax.vjp(te.swap_function(normed_mlp, "Float8CurrentScaling"), *MLP_ARGS)
    kept = [x.shape for x in jax.tree.leaves(pull_back) if x.dtype == jnp.float8_e4m3fn]
    assert sorted(kept) == [(32, 48), (32, 64), (48, 32), (48, 64)]


@pytest.mark.parametrize(("around", "written"), [(lambda f: f, 12), (jax.checkpoint, 14)])
def test_remat_writes_no_layout_that_its_pass_does_not_read(around, written, monkeypatch):
    """Each of six tensors is read in two layouts. Remat runs the first GEMM again, on two more."""
    # With several devices, a cast is hidden from JAX until it is known how to split it.
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    jax.clear_caches()
    swapped = around(te.swap_function(normed_mlp, "Float8CurrentScaling"))
    with posing_as(H100):
        casts = [
            eqn
            for eqn in cuda_equations(pulled_back(swapped), *MLP_ARGS)
            if "cast" in eqn.params["target_name"]
        ]
    assert sum(var.aval.dtype.itemsize == 1 for eqn in casts for var in eqn.outvars) == written
