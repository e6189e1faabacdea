"""Declares an op by its plain-JAX definition, and runs it on a chosen back end."""

import dataclasses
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
from te_plugin.sharding import meshes
from te_plugin.sharding.shards import Shards
from te_plugin.sharding.wrapper import Caller, Layout, sharded

Function = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Device(Shards):
    """One device's share of a call, and the back end that computes it."""

    backend: str = registry.REFERENCE

    def run(self, op: str, *arrays: Any, **options: Any) -> Any:
        return resolver.implementation(op, self.backend).run(*arrays, **options)


@functools.cache
def _jitted(
    local: Function,
    layout: Callable[..., Layout],
    chosen: registry.Backend,
    static: tuple[str, ...],
) -> Function:
    """Equal layers share one trace and one lowering."""

    def call(*arrays: Any, caller: Caller, **options: Any) -> Any:
        def on_device(shards: Shards, *arrays: Any) -> Any:
            return local(Device(shards.split, shards.scattered, chosen.name), *arrays, **options)

        arrays = no_derivative(arrays)
        # A user's back end sees whole arrays, and XLA can split plain JAX on a mesh we cannot see.
        plain = chosen.name == registry.REFERENCE and not meshes.is_on_mesh(arrays)
        if plain or not chosen.built_in or any(x.size == 0 for x in jax.tree.leaves(arrays)):
            return on_device(Shards(), *arrays)
        return sharded(on_device, lambda out: layout(out, *arrays, **options), caller, *arrays)

    call.__name__ = chosen.run.__name__
    return jax.jit(call, static_argnames=("caller", *static))


def op(name: str, layout: Callable[..., Layout], local: Function | None = None) -> Function:
    """Turns `reference(*arrays, **options)` into `run(backend, *arrays, **options)`.

    `layout(results, *arrays, **options)` names the dimensions, for sharding. Where shards have to
    exchange something, `local(device, *arrays, **options)` runs the op and does that.
    """

    def alone(device: Device, *arrays: Any, **options: Any) -> Any:
        return device.run(name, *arrays, **options)

    def declare(reference: Function) -> Function:
        registry.add_backend(name, registry.Backend(registry.REFERENCE, reference))

        def run(backend: str, *arrays: Any, caller: Caller | None = None, **options: Any) -> Any:
            # With no elements there is nothing to launch, and every back end agrees.
            empty = any(x.size == 0 for x in jax.tree.leaves(arrays))
            chosen = resolver.implementation(name, registry.REFERENCE if empty else backend)
            call = _jitted(local or alone, layout, chosen, tuple(options))
            return call(*arrays, caller=caller or Caller(), **options)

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
