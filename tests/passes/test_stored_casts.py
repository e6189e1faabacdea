"""Kernels that are in 8 bits already, in a swapped model and in `te.ops.dense`."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import te_plugin as te
from te_plugin.errors import UsageError
from te_plugin.runtime import probes

from coded_weights import BASE, BF16, FP8, INT8, K, X, steps
from eight_devices import needs_eight
from helpers import (
    BLOCKED,
    CURRENT,
    PER_TOKEN,
    assert_close,
    assert_identical,
    cuda_calls,
    error,
    layers_of,
    normal,
    pulled_back,
    with_gradients,
)
from machines import H100, L40

CODES = (normal(7, K, K) * 50).astype(FP8)
# The inputs are exact in FP8, so only a second rounding of the weight would show.
SIGNS = jnp.sign(X)
AS_STORED = {
    "tensor": ((), lambda p, x: x @ (p["base"].astype(x.dtype) * p["step"])),
    "tensor, transposed": (
        (1, 1),
        lambda p, x: x @ (0.5 * (-p["step"] * lax.stop_gradient(p["base"]).astype(x.dtype))).T,
    ),
    "tensor, divided": ((), lambda p, x: x @ (p["base"].astype(x.dtype) / (3 * p["step"]))),
    "after the matmul": ((K,), lambda p, x: x @ p["base"].astype(x.dtype) * p["step"]),
    "column": ((K,), lambda p, x: x @ (3 * (p["base"].astype(x.dtype) * p["step"]))),
    "column, transposed": ((K, 1), lambda p, x: x @ (p["base"].astype(x.dtype) * p["step"]).T),
}
NOTE = "read as it is stored"


@pytest.mark.sampled
@pytest.mark.parametrize("name", AS_STORED)
def test_an_fp8_weight_is_not_rounded_again(name, backend):
    shape, model = AS_STORED[name]
    arrays = {"base": CODES, "step": steps(*shape, size=0.3)}
    swapped = te.swap_function(model, {"recipe": PER_TOKEN, "backend": backend})
    assert NOTE in layers_of(swapped, arrays, X)["base"].reason

    def run(fn):
        y, pull_back = jax.vjp(
            lambda step, x: fn({**arrays, "step": step}, x), arrays["step"], SIGNS
        )
        return y, *pull_back(SIGNS[::-1])

    got, want = jax.jit(lambda: (run(swapped), run(model)))()
    assert error(got[0], want[0]) < 2e-3
    # A scale for each column goes into a new cast for the input's gradient, or into the cotangent.
    assert_close(got, want, 0.05 if K in shape else 2e-3)


@pytest.mark.parametrize(
    ("shape", "recipe"), [((K, 1), PER_TOKEN), ((K,), CURRENT), ((), "MXFP8BlockScaling")]
)
def test_scales_that_the_gemm_cannot_apply(shape, recipe):
    arrays, model = {"base": CODES, "step": steps(*shape)}, AS_STORED["tensor"][1]
    swapped = te.swap_function(model, recipe)
    assert NOTE not in layers_of(swapped, arrays, X)["base"].reason
    assert 0.01 < error(jax.jit(swapped)(arrays, SIGNS), model(arrays, SIGNS)) < 0.05


def gated(weight):
    def model(p, x):
        gate, up, down = (weight(p[name]) for name in ("gate", "up", "down"))
        return x + (jax.nn.silu(x @ gate) * (x @ up)) @ down

    return model


def decoded(p):
    return p["base"].astype(BF16) * p["step"].astype(BF16)


def mlp_of(codes, *shape):
    names = "gate", "up", "down"
    return {
        n: {"base": jnp.roll(codes, i), "step": steps(*shape, size=2e-3)}
        for i, n in enumerate(names)
    }


@pytest.mark.sampled
@pytest.mark.parametrize("shape", [(), (K,)])
@pytest.mark.parametrize("codes", [CODES, INT8["base"]], ids=["fp8", "int8"])
def test_a_gated_mlp(codes, shape, backend):
    arrays, x = mlp_of(codes, *shape), normal(8, 64, K, dtype=BF16)
    swapped = te.swap_function(gated(decoded), {"recipe": PER_TOKEN, "backend": backend})
    assert "gated silu" in layers_of(swapped, arrays, x)["down/base"].fused_with
    got, want = (
        with_gradients(lambda x, f=f: f(arrays, x) - x, x) for f in (swapped, gated(decoded))
    )
    assert_close(got, want, 0.12)


@pytest.mark.parametrize(
    ("machine", "codes", "shape", "as_stored", "fused"),
    [
        (H100, INT8["base"], (K,), False, True),
        (H100, CODES, (), True, True),
        (H100, CODES, (K,), True, False),
        (L40, CODES, (), True, False),
        (L40, CODES, (K,), False, False),
    ],
)
def test_it_lowers_for_cuda(machine, codes, shape, as_stored, fused):
    arrays, x = mlp_of(codes, *shape), normal(8, 64, K, dtype=BF16)
    with probes.posing_as(machine), mock.patch.object(jax, "device_count", lambda: 1):
        swapped = te.swap_function(gated(decoded), PER_TOKEN)
        assert (NOTE in layers_of(swapped, arrays, x)["up/base"].reason) == as_stored
        forward = cuda_calls(swapped, arrays, x)
        both = cuda_calls(lambda p, x: pulled_back(lambda x: swapped(p, x))(x), arrays, x)
    assert ("te_activated_gemm" in forward) == fused
    # Each gradient is cast once. Any other cast is that of a weight.
    assert forward.count("te_cast") == 3 * (not as_stored)
    assert both.count("te_cast") - (1 if machine is H100 else 2) == 3 * bool(shape)


@needs_eight
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["shard_map", "Auto", "Explicit"])
@pytest.mark.parametrize("name", ["tensor", "column", "int8"])
def test_on_a_mesh(name, kind):
    shape, model = AS_STORED["column" if name == "int8" else name]
    arrays = {"base": INT8["base"] if name == "int8" else CODES, "step": steps(*shape)}
    axes = (getattr(jax.sharding.AxisType, kind, jax.sharding.AxisType.Auto),) * 2
    mesh = jax.make_mesh((2, 2), ("data", "model"), axes)
    specs = {"base": P(None, "model"), "step": P("model") if shape else P()}, P("data")
    split_model = model
    if kind == "shard_map":
        out = P("data", None, "model")
        split_model = jax.shard_map(model, mesh=mesh, in_specs=specs, out_specs=out)

    def run(fn, arrays, x):
        def loss(step, x):
            y = te.swap_function(fn, PER_TOKEN)({**arrays, "step": step}, x)
            return (y * np.asarray(SIGNS)).sum(), y

        return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(arrays["step"], x)

    want = run(model, arrays, SIGNS)
    with jax.set_mesh(mesh):
        got = run(split_model, *jax.device_put((arrays, SIGNS), specs))
    assert_close(got, want, 2e-3)


@pytest.mark.sampled
@pytest.mark.parametrize("recipe", [CURRENT, PER_TOKEN, *BLOCKED])
@pytest.mark.parametrize(("layout", "axis"), [("columnwise", 0), ("rowwise", 1)])
def test_dense_takes_a_kernel_that_is_cast(recipe, layout, axis, backend):
    options = {"contracting_dims": ((2,), (axis,)), "recipe": recipe, "backend": backend}
    w = normal(9, K, 48).swapaxes(0, axis)
    cast = te.ops.quantize(w, recipe, operand="kernel", layout=layout, backend=backend)
    got, want = (
        with_gradients(lambda x, b, k=k: te.ops.dense(x, k, b, **options), X, normal(1, 48))
        for k in (cast, w)
    )
    assert_identical(got[0], want[0])
    assert_close(got, want, 0.06)


def test_dense_with_a_kernel_of_several_axes():
    w, dims = normal(9, 8, K, 3, 16), ((1, 2), (0, 1))
    for layout in "rowwise", "columnwise":
        cast = te.ops.quantize(w, operand="kernel", layout=layout)
        assert_close(*(te.ops.dense(X, k, None, dims) for k in (cast, w)), 1e-6)


def test_dense_refuses_a_kernel_that_is_cast_otherwise():
    with pytest.raises(UsageError, match="not quantized as Float8CurrentScaling"):
        te.ops.dense(X, te.ops.quantize(BASE, "MXFP8BlockScaling", operand="kernel"))
    with pytest.raises(UsageError, match="along the wrong axis"):
        cast = te.ops.quantize(BASE, "MXFP8BlockScaling", operand="kernel")
        te.ops.dense(X, cast, recipe="MXFP8BlockScaling")
