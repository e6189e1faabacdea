"""Sources: tensors that are not computed yet, so that a kernel can compute them as it reads.

`values` defines each in plain JAX. Arithmetic is float32, rounded once to `dtype`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from te_plugin.quant import examples
from te_plugin.quant.pytrees import static

# The dtypes that kernels compute in.
FLOATS = (jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float16), jnp.dtype(jnp.float32))


def _gelu(x: jax.Array) -> jax.Array:
    # The clip changes no value, and keeps 0 * inf out of the gradient.
    inner = jnp.clip(x, -100.0, 100.0)
    return x * jax.nn.sigmoid(1.5957691216057308 * (inner + 0.044715 * inner**3))


# csrc/handlers/cast.cc knows them by these names.
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": _gelu,
    "gelu_erf": functools.partial(jax.nn.gelu, approximate=False),
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "squared_relu": lambda x: jnp.square(jax.nn.relu(x)),
    # A relu whose slope at zero is a half.
    "maximum": lambda x: jnp.maximum(x, 0.0),
}


def rounded(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """x.astype(dtype), in a form that XLA may not skip for the sake of precision."""
    if dtype == jnp.bfloat16:
        return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7).astype(dtype)
    return lax.optimization_barrier(x.astype(dtype)) if dtype == jnp.float16 else x


def bfloat16_terms(x: jax.Array) -> list[jax.Array]:
    """Their sum has 16 bits of x, which is more than a GPU's float32 matmul keeps by default."""
    if x.dtype == jnp.bfloat16:
        return [x]
    wide = x.astype(jnp.float32)
    high = rounded(wide, jnp.bfloat16)
    return [high, (wide - high).astype(jnp.bfloat16)]


def rows_at(table: jax.Array, ids: jax.Array, fill: float = 0) -> jax.Array:
    """An id outside the table, such as -1, gives `fill`."""
    return table.at[ids].get(mode="fill", fill_value=fill, wrap_negative_indices=False)


class _ShapedAsX:
    x: jax.Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.x.shape


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Plain(_ShapedAsX):
    """An array. Rows where `keep` is false read as zero, whatever they hold."""

    x: jax.Array
    keep: jax.Array | None = None

    @property
    def dtype(self) -> DTypeLike:
        return self.x.dtype

    def values(self) -> tuple[jax.Array, ...]:
        return (self.x if self.keep is None else jnp.where(self.keep[..., None], self.x, 0),)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Normalized(_ShapedAsX):
    """A norm whose row statistics are known. An RMSNorm has no `mean`; vectors are float32.

    `gamma` and `beta` have one shape, and may differ by example, as `examples.py` describes.
    `partial_amax`, if a kernel has measured the values already, has their amax as its maximum.
    One that has cast them by token leaves its `data` and `scale_inv`.
    """

    x: jax.Array
    mean: jax.Array | None
    rstd: jax.Array
    gamma: jax.Array | None
    beta: jax.Array | None
    partial_amax: jax.Array | None
    dtype: DTypeLike = static()
    data: jax.Array | None = None
    scale_inv: jax.Array | None = None

    @property
    def examples(self) -> int:
        return max(examples.count(self.gamma), examples.count(self.beta))

    def standardized(self) -> jax.Array:
        x = self.x.astype(jnp.float32)
        return (x if self.mean is None else x - self.mean[..., None]) * self.rstd[..., None]

    def exact(self) -> jax.Array:
        y = self.standardized()
        y = y if self.gamma is None else y * examples.for_rows(self.gamma, y.shape)
        return y if self.beta is None else y + examples.for_rows(self.beta, y.shape)

    def values(self) -> tuple[jax.Array, ...]:
        return (rounded(self.exact(), self.dtype),)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GatedSum(_ShapedAsX):
    """x + gate * branch. The gate is float32, and may differ by example. Only norms take it."""

    x: jax.Array
    gate: jax.Array
    branch: jax.Array

    def values(self) -> tuple[jax.Array, ...]:
        gated = examples.for_rows(self.gate, self.shape) * self.branch.astype(jnp.float32)
        return (rounded(self.x.astype(jnp.float32) + gated, self.x.dtype),)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GateGradient(_ShapedAsX):
    """The gradient of a gated sum's branch, where `x` is the sum's.

    If it has the `branch` itself, its cast also gives the gate's gradient.
    """

    x: jax.Array
    gate: jax.Array
    branch: jax.Array | None
    dtype: DTypeLike = static()

    def values(self) -> tuple[jax.Array, ...]:
        gate = examples.for_rows(self.gate, self.shape)
        return (rounded(self.x.astype(jnp.float32) * gate, self.dtype),)

    def gate_gradient(self) -> jax.Array | None:
        if self.branch is None:
            return None
        products = self.x.astype(jnp.float32) * self.branch.astype(jnp.float32)
        return examples.summed_like(self.gate, products)


class Clamps(NamedTuple):
    """An activation reads min(x, x_max), and a clipped linear factor plus an offset."""

    x_max: float = math.inf
    linear_min: float = -math.inf
    linear_max: float = math.inf
    linear_offset: float = 0.0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Activated(_ShapedAsX):
    """activation(x), times `linear` if it is gated. With a `cotangent`, its inputs' gradients.

    Experts may have `clamps` too, and a float32 `factor` for each row.
    """

    x: jax.Array
    linear: jax.Array | None
    cotangent: jax.Array | None
    activation: str = static()
    dtype: DTypeLike = static()
    factor: jax.Array | None = None
    clamps: Clamps | None = static(default=None)

    def backward(self, cotangent: jax.Array) -> "Activated":
        return dataclasses.replace(self, cotangent=cotangent, dtype=self.x.dtype)

    def _unweighted(self, x: jax.Array, linear: jax.Array | float = 1.0) -> jax.Array:
        if self.clamps:
            x_max, low, high, offset = self.clamps
            x = x if x_max == math.inf else jnp.minimum(x, x_max)
            if self.linear is not None:
                linear = jnp.minimum(jnp.maximum(linear, low), high) + offset
        return ACTIVATIONS[self.activation](x) * linear

    @property
    def _inputs(self) -> list[jax.Array]:
        return [x.astype(jnp.float32) for x in (self.x, self.linear) if x is not None]

    def values(self) -> tuple[jax.Array, ...]:
        def forward(*inputs: jax.Array) -> jax.Array:
            y = self._unweighted(*inputs)
            return y if self.factor is None else y * self.factor[..., None]

        if self.cotangent is None:
            return (rounded(forward(*self._inputs), self.dtype),)
        gradients = jax.vjp(forward, *self._inputs)[1](self.cotangent.astype(jnp.float32))
        return tuple(rounded(gradient, self.dtype) for gradient in gradients)

    @property
    def has_factor_gradient(self) -> bool:
        return self.factor is not None and self.cotangent is not None

    def factor_gradient(self) -> jax.Array | None:
        if self.factor is None or self.cotangent is None:
            return None
        return jnp.sum(self._unweighted(*self._inputs) * self.cotangent.astype(jnp.float32), -1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Gathered:
    """Those rows of a matrix source. An index of -1 gives zeros. Only block casts take it."""

    index: jax.Array
    source: Plain | Activated

    @property
    def shape(self) -> tuple[int, ...]:
        return self.index.size, self.source.shape[-1]

    @property
    def dtype(self) -> DTypeLike:
        return self.source.dtype

    def values(self) -> tuple[jax.Array, ...]:
        return tuple(rows_at(x, self.index) for x in self.source.values())


@dataclasses.dataclass(frozen=True)
class Squash:
    """A head's logit is cap * tanh(scale * product), or with a cap of 0, scale * product."""

    scale: float = 1.0
    cap: float = 0.0

    def logits(self, products: jax.Array) -> jax.Array:
        scaled = products.astype(jnp.float32) * self.scale
        return jnp.tanh(scaled) * self.cap if self.cap else scaled

    @property
    def steepest(self) -> float:
        return self.scale * (self.cap or 1.0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LogitsGradient(_ShapedAsX):
    """The gradient of a head's products `x`, of which the first `words` columns are real.

    `terms` has four numbers for each row: a shift, the factor of exp(logit - shift), what is added
    at the row's label, and what is added everywhere. No value's magnitude is above `bound`.
    """

    x: jax.Array
    terms: jax.Array
    labels: jax.Array
    words: jax.Array
    bound: jax.Array
    squash: Squash = static()

    @property
    def dtype(self) -> DTypeLike:
        return jnp.float32

    def values(self) -> tuple[jax.Array, ...]:
        shift, softmax, at_label, everywhere = jnp.split(self.terms, 4, -1)
        logits = self.squash.logits(self.x)
        column = lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)
        values = jnp.exp(logits - shift) * softmax + everywhere
        values += jnp.where(column == self.labels[..., None], at_label, 0)
        if self.squash.cap:
            values *= 1 - jnp.square(logits / self.squash.cap)
        return (jnp.where(column < self.words, values, 0),)


Source = Plain | Normalized | GateGradient | Activated | Gathered | LogitsGradient
