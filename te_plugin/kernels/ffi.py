"""The one way to declare and call a CUDA kernel."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from te_plugin import extension, registry
from te_plugin.sharding.meshes import partly_manual, vary, varying_axes

_F = TypeVar("_F", bound=Callable[..., Any])

# In the order of the enum DType in csrc/kernels/launch.h.
FLOATS = (jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float16), jnp.dtype(jnp.float32))
AMAX_SLOTS = 1024


def dtype_code(dtype: DTypeLike) -> np.int32:
    return np.int32(FLOATS.index(jnp.dtype(dtype)))


def kernel(
    op: str,
    declines: Callable[..., str | None] = lambda *_, **__: None,
    emulates: Callable[..., str | None] = lambda *_, **__: None,
    **minimums: Any,
) -> Callable[[_F], _F]:
    """Registers the decorated function as the "cuda" back end of `op`."""
    minimums = {"compute_capability": (8, 0), "cuda": (13, 0), "jax": (0, 10, 2), **minimums}

    def refusal(*operands: Any, **facts: Any) -> str | None:
        return partly_manual(*operands) or declines(*operands, **facts)

    def register(run: _F) -> _F:
        requires = registry.Requirements(**minimums, extension=True)
        registry.add_backend(op, registry.Backend("cuda", run, requires, refusal, emulates))
        return run

    return register


@functools.cache
def register_handlers() -> None:
    module = extension.load().module
    for name, stages in module.handlers().items() if module else ():
        jax.ffi.register_ffi_target(name, stages, platform="CUDA")


def result(shape: Sequence[int], dtype: DTypeLike, wanted: bool = True) -> jax.ShapeDtypeStruct:
    """A kernel skips a result that is empty."""
    return jax.ShapeDtypeStruct(tuple(shape) if wanted else (0,), dtype)


def call(
    target: str,
    operands: Sequence[jax.Array | None],
    results: Sequence[jax.ShapeDtypeStruct],
    **attributes: Any,
) -> list[Any]:
    """Runs a handler. None stands for an absent operand, and for a result that was not wanted."""
    register_handlers()
    arrays = [jnp.zeros(0, jnp.float32) if x is None else x for x in operands]
    axes = varying_axes(*arrays)
    arrays = [vary(x, axes) for x in arrays]
    outputs = jax.ffi.ffi_call(target, results, vmap_method="sequential")(*arrays, **attributes)
    return [vary(y, axes) if y.size else None for y in outputs]


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def as_matrix(x: jax.Array, row_axes: int, multiples: tuple[int, int] = (1, 1)) -> jax.Array:
    """Flattens the first `row_axes` axes and the rest, and pads each with zeros to a multiple."""
    sizes = math.prod(x.shape[:row_axes]), math.prod(x.shape[row_axes:])
    padding = [
        (0, round_up(size, multiple) - size)
        for size, multiple in zip(sizes, multiples, strict=True)
    ]
    matrix = x.reshape(sizes)
    return jnp.pad(matrix, padding) if any(after for _, after in padding) else matrix
