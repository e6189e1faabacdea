"""The one quantized array type, and what a cast returns."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


def static(**kwargs: Any) -> Any:
    """A dataclass field that is part of the pytree's structure."""
    return dataclasses.field(metadata={"static": True}, **kwargs)


def rotate_axes(x: jax.Array, first: int) -> jax.Array:
    """Transposes x so that the axis `first` leads and the earlier ones trail."""
    return jnp.transpose(x, (*range(first, x.ndim), *range(first)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ScaledTensor:
    """FP8 `data` whose values are `data * scale_inv`.

    The axes before `flatten_axis` are the rows and the others the columns. A row-wise tensor
    stores the rows first, and a column-wise one the columns. GEMMs contract what is stored last.
    `dtype` is that of the array that was quantized.
    """

    data: jax.Array
    scale_inv: jax.Array
    dtype: DTypeLike = static()
    flatten_axis: int = static()
    columnwise: bool = static(default=False)

    @property
    def _leading_axes(self) -> int:
        """How many axes of `data` come before the contracted ones."""
        return self.data.ndim - self.flatten_axis if self.columnwise else self.flatten_axis

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array that was quantized."""
        first = self._leading_axes if self.columnwise else 0
        return self.data.shape[first:] + self.data.shape[:first]

    def dequantize(self, dtype: DTypeLike | None = None) -> jax.Array:
        """The values, in the shape of the original and by default in its dtype."""
        values = (self.data.astype(jnp.float32) * self.scale_inv).astype(dtype or self.dtype)
        return rotate_axes(values, self._leading_axes) if self.columnwise else values


def free_shape(tensor: ScaledTensor) -> tuple[int, ...]:
    """The sizes of the axes that a GEMM keeps."""
    return tensor.data.shape[: tensor._leading_axes]


class Quantized(NamedTuple):
    """One cast tensor. What was not asked for is None."""

    rowwise: jax.Array | None
    columnwise: jax.Array | None
    scale_inv: jax.Array
    amax: jax.Array | None
    column_sum: jax.Array | None

    def operand(self, dtype: DTypeLike, *, columnwise: bool) -> ScaledTensor | None:
        data = self.columnwise if columnwise else self.rowwise
        if data is None:
            return None
        return ScaledTensor(data, self.scale_inv, dtype, data.ndim - 1, columnwise)


class Wanted(NamedTuple):
    """Which results of a cast to compute."""

    rowwise: bool = False
    columnwise: bool = False
    column_sum: bool = False
