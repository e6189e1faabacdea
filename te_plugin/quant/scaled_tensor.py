"""The one quantized array type."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from te_plugin.quant import blocks, hadamard
from te_plugin.quant.formats import Cast
from te_plugin.quant.pytrees import static


def rotate_axes(x: jax.Array, first: int) -> jax.Array:
    """Transposes x so that the axis `first` leads and the earlier ones trail."""
    return jnp.transpose(x, (*range(first, x.ndim), *range(first)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ScaledTensor:
    """FP8 or FP4 `data` whose values are `data * scale_inv`, times any `global_scale_inv`.

    The axes before `flatten_axis` are the rows and the others the columns. A row-wise tensor
    stores the rows first, and a column-wise one the columns. GEMMs contract what is stored last.
    `dtype` is that of the array that was quantized.

    With blocks, `scale_inv` has an entry for each block of that stored matrix, in row-major order.
    E8M0 scales are held as uint8.
    """

    data: jax.Array
    scale_inv: jax.Array
    dtype: DTypeLike = static()
    flatten_axis: int = static()
    columnwise: bool = static(default=False)
    global_scale_inv: jax.Array | None = None
    # The cast, if it has blocks, and the original's rows, if a Hadamard transform has padded them.
    _rule: Cast | None = static(default=None)
    _rows: tuple[int, ...] | None = static(default=None)

    @property
    def _leading_axes(self) -> int:
        """How many axes of `data` come before the contracted ones."""
        if not self.columnwise:
            return self.flatten_axis
        return self.data.ndim - (self.flatten_axis if self._rows is None else 1)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array that was quantized."""
        if not self.columnwise:
            return self.data.shape
        rows = contracted_shape(self) if self._rows is None else self._rows
        return rows + free_shape(self)

    @property
    def block(self) -> tuple[int, int] | None:
        """The shape of a block of the stored matrix, or None if the tensor has one scale."""
        if not self._rule or not (rule := self._rule.blocks):
            return None
        return rule.width, rule.length or math.prod(contracted_shape(self))

    def dequantize(self, dtype: DTypeLike | None = None) -> jax.Array:
        """The values, in the shape of the original and by default in its dtype."""
        values = block_values(self) * tensor_scale(self)
        if is_rotated(self):
            values = hadamard.rotate_back(values)[:, : math.prod(self.shape[: self.flatten_axis])]
        return (
            (values.T if self.columnwise else values)
            .reshape(self.shape)
            .astype(dtype or self.dtype)
        )


def rule_of(tensor: ScaledTensor) -> Cast:
    """Its cast, as far as a GEMM needs to know."""
    return tensor._rule or Cast(tensor.data.dtype.name)


def is_rotated(tensor: ScaledTensor) -> bool:
    return tensor.columnwise and rule_of(tensor).hadamard


def free_shape(tensor: ScaledTensor) -> tuple[int, ...]:
    """The sizes of the axes that a GEMM keeps."""
    return tensor.data.shape[: tensor._leading_axes]


def contracted_shape(tensor: ScaledTensor) -> tuple[int, ...]:
    return tensor.data.shape[tensor._leading_axes :]


def stored_matrix(tensor: ScaledTensor) -> jax.Array:
    return tensor.data.reshape(math.prod(free_shape(tensor)), math.prod(contracted_shape(tensor)))


def block_values(tensor: ScaledTensor) -> jax.Array:
    """The stored matrix in float32, with every scale applied but `tensor_scale`."""
    if rule := rule_of(tensor).blocks:
        return blocks.decode(stored_matrix(tensor), tensor.scale_inv, rule)
    return stored_matrix(tensor).astype(jnp.float32)


def tensor_scale(tensor: ScaledTensor) -> jax.Array | float:
    """The factor that all the elements share."""
    if not rule_of(tensor).blocks:
        return tensor.scale_inv
    return 1.0 if tensor.global_scale_inv is None else tensor.global_scale_inv


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LazyTranspose:
    """Stands for the column-wise layout of a row-wise tensor, which the GEMM will transpose.

    So a sharded tensor is gathered once for both of its GEMMs. One with a scale for each token gets
    a common scale as it is transposed.
    """

    tensor: ScaledTensor


Operand = ScaledTensor | LazyTranspose


def sizes_of(operand: Operand) -> tuple[int, int]:
    """How many vectors a GEMM sees in it, and their depth."""
    if isinstance(operand, LazyTranspose):
        return sizes_of(operand.tensor)[::-1]
    return math.prod(free_shape(operand)), math.prod(contracted_shape(operand))
