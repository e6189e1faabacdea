"""`te.ops.activation`, and its gradient."""

import jax
from jaxtyping import Array, Float

from te_plugin.errors import UsageError, check_choice
from te_plugin.ops.activation.op import ACTIVATE
from te_plugin.ops.arguments import float_array
from te_plugin.ops.gradients import Differentiable
from te_plugin.quant.sources import Activated
from te_plugin.runtime.registry import Call
from te_plugin.runtime.resolver import Backend

NAMES = ("gelu", "gelu_erf", "quick_gelu", "silu", "relu", "squared_relu")

Rows = Float[Array, "*tokens width"]


def _activation(backend: Backend, name: str, x: Rows, linear: Rows | None) -> Rows:
    def forward(inputs: tuple[Rows, Rows | None], *_: object) -> tuple[Rows, Activated]:
        source = Activated(*inputs, None, name, x.dtype)
        return ACTIVATE.on(backend)(source)[0][0], source

    def backward(source: Activated, dy: Rows) -> tuple[Rows, Rows | None]:
        dx, *dlinear = ACTIVATE.on(backend)(source.backward(dy))[0]
        return dx, dlinear[0] if dlinear else None

    return Differentiable(forward, backward)((x, linear))


def activation(
    x: Rows, name: str = "gelu", *, linear: Rows | None = None, backend: str = "auto"
) -> Rows:
    """name(x), in float32 inside. The gated form multiplies that by `linear`.

    `name` is gelu (the tanh form), gelu_erf, quick_gelu, silu, relu or squared_relu.
    """
    check_choice("activation", name, NAMES)
    x = float_array(x, "x")
    if linear is not None:
        linear = float_array(linear, "linear")
        if (linear.shape, linear.dtype) != (x.shape, x.dtype):
            raise UsageError(
                f"linear is {linear.dtype}{list(linear.shape)}, and x is {x.dtype}{list(x.shape)}. "
                "Give them the same shape and dtype."
            )
    chosen = ACTIVATE.choose(backend, Call((jax.typeof(x),))).backend
    return _activation(chosen, name, x, linear)
