"""Activations, plain and gated, and their gradients."""

import functools

import jax

from te_plugin import resolver
from te_plugin.errors import UsageError, check_choice
from te_plugin.numerics.sources import Activated
from te_plugin.ops.dimensions import of_source, rows_of
from te_plugin.ops.dispatch import float_array, op
from te_plugin.ops.markers import reverse_only
from te_plugin.sharding.wrapper import Layout

_NAMES = ("gelu", "gelu_erf", "quick_gelu", "silu", "relu", "squared_relu")


def _layout(out: tuple[jax.Array, ...], source: Activated) -> Layout:
    return Layout({"input": of_source(source)}, tuple(map(rows_of, out)))


@op("activation", _layout)
def activate(source: Activated) -> tuple[jax.Array, ...]:
    return source.values()


def _forward(
    backend: str, name: str, x: jax.Array, linear: jax.Array | None
) -> tuple[jax.Array, Activated]:
    source = Activated(x, linear, None, name, x.dtype)
    return activate(backend, source)[0], source


def _backward(
    backend: str, _: str, source: Activated, dy: jax.Array
) -> tuple[jax.Array, jax.Array | None]:
    dx, *dlinear = activate(backend, source.backward(dy))
    return dx, dlinear[0] if dlinear else None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _activation(backend: str, name: str, x: jax.Array, linear: jax.Array | None) -> jax.Array:
    return _forward(backend, name, x, linear)[0]


_activation.defvjp(_forward, _backward)


def activation(
    x: jax.Array, name: str = "gelu", *, linear: jax.Array | None = None, backend: str = "auto"
) -> jax.Array:
    """name(x), in float32 inside. The gated form multiplies that by `linear`.

    `name` is gelu (the tanh form), gelu_erf, quick_gelu, silu, relu or squared_relu.
    """
    check_choice("activation", name, _NAMES)
    x = float_array(x, "x")
    if linear is not None:
        linear = float_array(linear, "linear")
        if (linear.shape, linear.dtype) != (x.shape, x.dtype):
            raise UsageError(
                f"linear is {linear.dtype}{list(linear.shape)}, and x is {x.dtype}{list(x.shape)}. "
                "Give them the same shape and dtype."
            )
    chosen = resolver.resolve("activation", backend, jax.typeof(x)).backend
    return _activation(chosen, name, *reverse_only((x, linear)))
