"""XLA may hand a kernel a slice of a larger buffer. It then drops the alias that was asked for, and
the slice may start anywhere. Each step runs several times, so that a command buffer replays it.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import te_plugin as te
from te_plugin.ops import ffi
from te_plugin.ops.matmul.op import MATMUL_ONTO
from te_plugin.ops.segment_sum.op import SEGMENT_SUM

import op_catalog
from helpers import CURRENT, assert_close, assert_identical, normal, on, pulled_back

pytestmark = pytest.mark.gpu
RECORDING = {
    "recorded": {"xla_gpu_graph_min_graph_size": 1},
    "launched": {"xla_gpu_enable_command_buffer": ""},
}
each_way = pytest.mark.parametrize("options", RECORDING.values(), ids=RECORDING)


def add_rows(backend, table):
    ids, rows = np.arange(300, dtype=np.int32) % 7 * 5, normal(1, 300, 128)
    return SEGMENT_SUM.alone(on(backend))(
        rows, ids, table, segments=len(table), dtype=table.dtype, long=True
    )


def add_product(backend, total):
    lhs, rhs = (
        te.ops.quantize(normal(seed, size, 32), backend="reference")
        for seed, size in enumerate(total.shape)
    )
    return MATMUL_ONTO.alone(on(backend))(
        lhs, rhs, None, total, out_dtype=total.dtype, fast_accumulation=False
    )


@each_way
@pytest.mark.parametrize("how", ["a slice", "no alias"])
@pytest.mark.parametrize("update", [add_rows, add_product])
def test_an_update_in_place_needs_no_alias(monkeypatch, update, how, options):
    if how == "no alias":
        call = ffi.call_in_order
        monkeypatch.setattr(
            ffi, "call_in_order", lambda *args, **attributes: call(*args[:3], **attributes)
        )

    def step(backend, whole):
        return update(backend, whole[8:56] if how == "a slice" else whole)

    ours = jax.jit(functools.partial(step, "cuda"), compiler_options=options)
    for seed in range(3):
        whole = normal(seed, 64, 128, scale=10)
        assert_close(ours(whole), step("reference", whole), 1e-3)
        assert_identical(whole, normal(seed, 64, 128, scale=10))


def cases():
    def attend(*qkv):
        return te.ops.attention(*qkv, soft_cap=5.0, backend="cuda")

    def head(x, kernel):
        labels = np.arange(len(x)) % kernel.shape[1]
        return te.ops.linear_cross_entropy(x, kernel, labels, recipe=CURRENT, backend="cuda")

    found = op_catalog.with_no_recipe(128, jnp.bfloat16, "cuda")
    for recipe in "BF16", CURRENT, "Float8BlockScaling":
        own = op_catalog.with_a_recipe(recipe, 128, jnp.bfloat16, "cuda")
        found |= {f"{name} {recipe}": case for name, case in own.items()}
    found["attention"] = attend, tuple(normal(0, 3, 2, 128, 2, 64, dtype=jnp.bfloat16))
    found["loss"] = head, (normal(0, 128, 64, dtype=jnp.bfloat16), normal(1, 64, 256, scale=0.1))
    return found


@each_way
@pytest.mark.parametrize(
    "name",
    [
        *("layernorm", "activation", "softmax", "grouped_gemm", "rotary", "segment sum"),
        *(f"dense {CURRENT}", "dense Float8BlockScaling", "grouped_dense BF16", f"moe {CURRENT}"),
        *("attention", "loss"),
    ],
)
def test_an_operand_may_start_anywhere(name, options):
    """As each weight does that is cut from one flat vector of parameters."""
    fn, args = cases()[name]
    # The gradients of `grouped_gemm` are XLA's own GEMMs, which fail on such a slice.
    step = fn if name == "grouped_gemm" else pulled_back(fn)

    def cut(*vectors):
        pairs = zip(vectors, args, strict=True)
        return step(*(v[1 : 1 + math.prod(x.shape)].reshape(x.shape) for v, x in pairs))

    whole, sliced = jax.jit(step), jax.jit(cut, compiler_options=options)
    # Keeping each step's vectors gives the next ones other addresses.
    steps = [[jnp.pad(x.ravel() * factor, (1, 7)) for x in args] for factor in (1, 0.5, 0.25)]
    for vectors, factor in [*zip(steps, (1, 0.5, 0.25), strict=True)] * 2:
        assert_close(sliced(*vectors), whole(*(x * factor for x in args)), 1e-2)
