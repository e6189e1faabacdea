"""Our kernels while another holds some multiprocessors, as a collective's would."""

import argparse
import contextlib
import ctypes
import functools
import math
import statistics
import time
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

import te_plugin as te
from benchmarks.timing import header, row
from te_plugin.demo.timing import CompiledStep, sustained_ms
from te_plugin.ops.fused_matmul.op import SIDE_BY_SIDE
from te_plugin.ops.thin_matmul.op import THIN_MATMULS
from te_plugin.ops.thin_matmul.reference import Factors
from te_plugin.quant.sources import Plain
from te_plugin.recipe import Float8CurrentScaling
from te_plugin.runtime.registry import CUDA
from te_plugin.runtime.resolver import PLAIN_JAX, Backend

_SPIN = b"""
.version 7.0
.target sm_80
.address_size 64
.visible .entry spin(.param .u64 ns) {
  .reg .u64 %t<3>; .reg .pred %p;
  ld.param.u64 %t0, [ns];
  mov.u64 %t1, %globaltimer;
  add.u64 %t1, %t1, %t0;
AGAIN:
  nanosleep.u32 2000;
  mov.u64 %t2, %globaltimer;
  setp.lt.u64 %p, %t2, %t1;
  @%p bra AGAIN;
  ret;
}
"""
# A block with this much shared memory leaves no room for one of a GEMM.
_SHARED_BYTES, _MOST_SHARED_BYTES = 200 * 1024, 8
_BY_TOKEN = Float8CurrentScaling(per_token=True, fp8_format="E4M3", accumulation="fast")
_HELD, _SECONDS = (2, 16), 0.3
# A short step is repeated until the host's delays are a small part of its time.
_LEAST_CALLS, _LEAST_MS, _ROUNDS = 8, 20, 3


def _call(name: str, *args: object) -> None:
    if status := getattr(ctypes.CDLL("libcuda.so.1"), name)(*args):
        raise SystemExit(f"{name} failed with the CUDA driver's error {status}.")


@functools.cache
def _spinner() -> tuple[ctypes.c_void_p, ctypes.c_void_p]:
    """The kernel, and a stream beside JAX's."""
    context, module, kernel, stream = (ctypes.c_void_p() for _ in range(4))
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    _call("cuCtxSetCurrent", context)
    _call("cuModuleLoadData", ctypes.byref(module), _SPIN)
    _call("cuModuleGetFunction", ctypes.byref(kernel), module, b"spin")
    _call("cuFuncSetAttribute", kernel, _MOST_SHARED_BYTES, _SHARED_BYTES)
    _call("cuStreamCreate", ctypes.byref(stream), 1)
    return kernel, stream


@contextlib.contextmanager
def holding(multiprocessors: int) -> Iterator[None]:
    """It fails if what runs inside outlasts the hold."""
    (kernel, stream), ns = _spinner(), ctypes.c_uint64(int(_SECONDS * 1e9))
    args = (ctypes.c_void_p * 1)(ctypes.addressof(ns))
    if multiprocessors:
        shape = multiprocessors, 1, 1, 32, 1, 1
        _call("cuLaunchKernel", kernel, *shape, _SHARED_BYTES, stream, args, None)
    start = time.perf_counter()
    time.sleep(0.01)
    yield
    if time.perf_counter() - start > _SECONDS:
        raise SystemExit("The work outlasted the kernel that was to hold the multiprocessors.")
    _call("cuStreamSynchronize", stream)


def _steps(shrunk: bool) -> dict[str, CompiledStep]:
    backend = PLAIN_JAX if shrunk else Backend(CUDA, te.capabilities())

    def drawn(*shape: int) -> Array:
        sizes = [n // 64 if shrunk and n > 128 else n for n in shape]
        return (jax.random.normal(jax.random.key(shape[-1]), sizes) * 0.05).astype(jnp.bfloat16)

    def step(fn: Callable[..., Array], *args: PyTree) -> CompiledStep:
        return CompiledStep(
            jax.grad(lambda *xs: fn(*xs).astype(jnp.float32).sum() ** 2, (0, 1)), *args
        )

    def mlp(p: PyTree, x: Array) -> Array:
        return x + (jax.nn.silu(x @ p["gate"]) * (x @ p["up"])) @ p["down"]

    def dense(x: Array, *kernels: Array) -> CompiledStep:
        lhs, *rhs = (te.ops.quantize(each, "Float8CurrentScaling") for each in (x, *kernels))
        multiply = SIDE_BY_SIDE.on(backend)
        return CompiledStep(lambda *both: multiply(*both, (None,) * 2, dtype=x.dtype), lhs, (*rhs,))

    def attention(q: Array, kv: Array) -> Array:
        return te.ops.attention(q, kv, kv, causal=True, soft_cap=50.0)

    def causal(q: Array, kv: Array) -> Array:
        return te.ops.attention(q, kv, kv, causal=True)

    def few_tokens(*kernels: Array) -> CompiledStep:
        """Several in a call, or it would time the launches."""
        rhs = [te.ops.quantize(each, _BY_TOKEN, operand="kernel") for each in kernels]
        rows = [te.ops.quantize(x[i : i + 64], _BY_TOKEN) for i in range(16)]
        multiply = SIDE_BY_SIDE.on(backend)
        return CompiledStep(
            lambda rows, rhs: [multiply(lhs, rhs, (None,) * 2, dtype=x.dtype) for lhs in rows],
            rows,
            (*rhs,),
        )

    def thin(x: Array, across: Array, down: Array) -> PyTree:
        return THIN_MATMULS.on(backend)(Plain(x), (Factors(across, down),))

    def experts(recipe: str) -> CompiledStep:
        rows, stack = drawn(65536, 2048), drawn(32, 2048, 2048)
        sizes = jnp.full(32, len(rows) // 32, jnp.int32)
        return step(lambda x, w: te.ops.grouped_dense(x, w, sizes, None, recipe), rows, stack)

    params = {"gate": drawn(4096, 8192), "up": drawn(4096, 8192), "down": drawn(8192, 4096)}
    x = drawn(16384, 4096)
    return {
        "An MLP, stock": step(mlp, params, x),
        "An MLP under `auto`": step(te.swap_function(mlp), params, x),
        "Our dense GEMM, forward": dense(x, params["down"], params["down"]),
        "Our GEMM of 64 tokens, 16 times": few_tokens(*drawn(2, 14336, 4096)),
        "Our adapters' GEMM": CompiledStep(
            thin, drawn(16384, 14336), drawn(16, 14336), drawn(16384, 16)
        ),
        "Our attention": step(attention, *drawn(2, 4, 4096, 16, 128)),
        "Our attention, with cuDNN's forward": step(causal, *drawn(2, 4, 4096, 16, 128)),
        "Our grouped GEMM in BF16": experts("BF16"),
        "Our grouped GEMM in FP8": experts("Float8CurrentScaling"),
    }


def _free_and_held(step: CompiledStep, shrunk: bool) -> list[float]:
    """The median times with no multiprocessor held, and with each of `_HELD`."""
    warm = sustained_ms(step, _LEAST_CALLS)
    calls = max(_LEAST_CALLS, math.ceil(_LEAST_MS / warm))

    def held(count: int) -> float:
        with contextlib.nullcontext() if shrunk else holding(count):
            return sustained_ms(step, calls)

    rounds = [[held(count) for count in (0, *_HELD)] for _ in range(_ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def busy(args: argparse.Namespace) -> None:
    """Forward and backward passes while another stream holds some multiprocessors."""
    header("Layer", "ms", *(f"Slowdown with {count} held" for count in _HELD))
    for name, step in _steps(args.shrunk).items():
        free, *held = _free_and_held(step, args.shrunk)
        row(name, f"{free:.2f}", *(f"{ms / free:.2f}" for ms in held))
