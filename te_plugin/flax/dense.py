"""A norm, a projection, and the two together."""

from collections.abc import Iterable
from typing import Protocol

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import DTypeLike

from te_plugin.errors import UsageError
from te_plugin.flax import parts
from te_plugin.flax.context import Autocasting
from te_plugin.flax.parts import Initializer, Shape
from te_plugin.flax.sharding import Axes, constrain
from te_plugin.ops.arguments import float_array


class _NormFirst(parts.Normalizing, Protocol):
    axis: int | Iterable[int]
    enable_layernorm: bool
    layernorm_input_axes: Axes | None
    ln_bias_axes: Axes

    @property
    def ln_bias_init(self) -> Initializer: ...


def _dense(module: "DenseGeneral | LayerNormDenseGeneral", x: jax.Array, axes: Shape) -> jax.Array:
    parts.refuse_named_casts(module)
    features, init = parts.as_tuple(module.features), module.kernel_init or parts.TRUNCATED_NORMAL
    shape = (*(x.shape[axis] for axis in axes), *features)
    kernel, bias = parts.parameter(module, "kernel", init, shape, module.kernel_axes), None
    if module.use_bias:
        bias = parts.parameter(module, "bias", module.bias_init, features, module.bias_axes)
    y = parts.project(x, kernel, bias, axes)
    if module.enable_low_rank_adaptation:
        y += parts.adaptation(module, "", init, x, axes, features)
    return y


def normalized_input(module: _NormFirst, inputs: jax.Array) -> jax.Array:
    """What the projection of a module that starts with an optional norm reads."""
    x = float_array(inputs, "inputs")
    if parts.as_tuple(module.axis) not in [(-1,), (x.ndim - 1,)]:
        raise UsageError(f"axis is {module.axis}. Move the features to the last axis, and give -1.")
    x = constrain(x, module.layernorm_input_axes)
    if not module.enable_layernorm:
        return x
    return parts.normalize(module, x, module.ln_bias_init, module.ln_bias_axes)


class LayerNorm(nn.Module):
    """LayerNorm or RMSNorm over the last axis. With `zero_centered_gamma` the factor is 1 + scale.

    Here and in the other layers, `dtype` is that of the parameters; results have the input's.
    """

    epsilon: float = 1e-6
    layernorm_type: str = "layernorm"
    zero_centered_gamma: bool = False
    scale_init: Initializer | None = None
    scale_axes: Axes = ("embed",)
    bias_init: Initializer = nn.initializers.zeros
    bias_axes: Axes = ("embed",)
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return parts.normalize(self, float_array(x, "x"), self.bias_init, self.bias_axes)


class DenseGeneral(Autocasting):
    """Projects the `axis` of its input to `features`. Each may be a tuple.

    A low-rank adaptation adds x . A . B, times alpha / rank if there is an alpha.
    """

    features: int | Iterable[int]
    kernel_init: Initializer | None = None
    kernel_axes: Axes = ()
    use_bias: bool = True
    bias_init: Initializer = nn.initializers.zeros
    bias_axes: Axes = ()
    enable_low_rank_adaptation: bool = False
    low_rank_adaptation_dim: int = 32
    low_rank_adaptation_alpha: float | None = None
    axis: int | Iterable[int] = -1
    dtype: DTypeLike = jnp.float32
    input_axes: Axes | None = ()
    transpose_batch_sequence: bool = False
    quantization_checkpoint_name: str | None = None

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        x, given = float_array(inputs, "inputs"), parts.as_tuple(self.axis)
        axes = tuple(axis % x.ndim for axis in given if -x.ndim <= axis < x.ndim)
        if len(set(axes)) != len(given):
            raise UsageError(f"axis is {self.axis}. Give distinct axes of the shape {x.shape}.")
        return _dense(self, constrain(x, self.input_axes), axes)


class LayerNormDenseGeneral(Autocasting):
    """A norm, then a projection of the last axis, divided by `depth_scaling` if there is one.

    It returns a pair, whose second part is the norm's output or None.
    """

    features: int | Iterable[int]
    enable_layernorm: bool = True
    layernorm_type: str = "layernorm"
    epsilon: float = 1e-6
    zero_centered_gamma: bool = False
    scale_init: Initializer | None = None
    scale_axes: Axes = ("embed",)
    ln_bias_init: Initializer = nn.initializers.zeros
    ln_bias_axes: Axes = ("embed",)
    kernel_init: Initializer | None = None
    kernel_axes: Axes = ()
    use_bias: bool = False
    bias_init: Initializer = nn.initializers.zeros
    bias_axes: Axes = ()
    return_layernorm_output: bool = False
    enable_low_rank_adaptation: bool = False
    low_rank_adaptation_dim: int = 32
    low_rank_adaptation_alpha: float | None = None
    axis: int | Iterable[int] = -1
    dtype: DTypeLike = jnp.float32
    layernorm_input_axes: Axes | None = None
    dot_input_axes: Axes | None = None
    depth_scaling: float | None = None
    transpose_batch_sequence: bool = False
    quantization_checkpoint_name: str | None = None

    @nn.compact
    def __call__(self, inputs: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        x = normalized_input(self, inputs)
        y = _dense(self, constrain(x, self.dot_input_axes), (x.ndim - 1,))
        if self.depth_scaling is not None:
            y = (y / self.depth_scaling).astype(y.dtype)
        return y, x if self.return_layernorm_output else None
