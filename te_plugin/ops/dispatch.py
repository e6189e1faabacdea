"""Declares an op by its plain-JAX definition, and runs it on a chosen back end."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import te_plugin.kernels  # noqa: F401  (registers the CUDA back ends)
from te_plugin import registry, resolver
from te_plugin.errors import UsageError
from te_plugin.kernels.ffi import FLOATS
from te_plugin.ops.markers import no_derivative


@functools.cache
def _jitted(run: Callable[..., Any], static: tuple[str, ...]) -> Callable[..., Any]:
    """Equal layers share one trace and one lowering."""

    @functools.wraps(run, assigned=("__name__",))
    def guarded(*arrays: Any, **options: Any) -> Any:
        return run(*no_derivative(arrays), **options)

    del guarded.__wrapped__
    return jax.jit(guarded, static_argnames=static)


def op(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Turns `reference(*arrays, **options)` into `run(backend, *arrays, **options)`."""

    def declare(reference: Callable[..., Any]) -> Callable[..., Any]:
        registry.add_backend(name, registry.Backend(registry.REFERENCE, reference))

        def run(backend: str, *arrays: Any, **options: Any) -> Any:
            # With no elements there is nothing to launch, and every back end agrees.
            empty = any(x.size == 0 for x in jax.tree.leaves(arrays))
            chosen = reference if empty else resolver.implementation(name, backend).run
            return _jitted(chosen, tuple(options))(*arrays, **options)

        return run

    return declare


def float_array(x: Any, role: str) -> jax.Array:
    """Checks an argument of a public op."""
    x = jnp.asarray(x)
    if x.dtype not in FLOATS or x.ndim == 0:
        raise UsageError(
            f"{role} has dtype {x.dtype} and shape {x.shape}. "
            "Pass a bfloat16, float16 or float32 array with at least one axis."
        )
    return x
