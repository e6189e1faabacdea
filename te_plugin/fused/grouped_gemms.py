"""How a stage casts and multiplies when its rows come in groups, each with a matrix of its own."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from te_plugin.fused.dense_gemms import CastRows, Factor, Kernel, Request, Rows, Salt
from te_plugin.fused.quantizer import Quantizer
from te_plugin.fused.scale_marks import LayerRef
from te_plugin.ops.cast.types import CastRequest
from te_plugin.ops.grouped_matmul.op import GROUPED_MATMUL
from te_plugin.ops.grouped_matmul.reference import Bounds
from te_plugin.quant.formats import Gemm, Role
from te_plugin.quant.scaled_tensor import (
    LazyTranspose,
    ScaledTensor,
    block_values,
    rule_of,
    tensor_scale,
)
from te_plugin.quant.sources import Plain, Source
from te_plugin.runtime.markers import as_dot_result
from te_plugin.sharding import meshes


class Groups(NamedTuple):
    starts: Bounds
    ends: Bounds

    @classmethod
    def of(cls, sizes: Int[Array, " groups"], rows: int) -> "Groups":
        """Negative sizes count as 0, and groups stop at the last row, so no kernel leaves it."""
        ends = jnp.minimum(jnp.cumsum(jnp.clip(sizes.astype(jnp.int32), 0, rows)), rows)
        return cls(jnp.pad(ends[:-1], (1, 0)), ends)

    def source(self, x: Rows) -> Plain:
        return Plain(x, jnp.arange(x.shape[0]) < self.ends[-1])

    def aligned(self, length: int) -> "Groups":
        """Each group made a whole number of blocks long."""
        ends = jnp.cumsum(-((self.starts - self.ends) // length) * length)
        return Groups(jnp.pad(ends[:-1], (1, 0)), ends)

    def aligned_source(self, x: Rows, length: int) -> Plain:
        """x in the groups of `aligned`, so that no block holds two experts' rows."""
        moved = self.aligned(length)
        place = jnp.arange((x.shape[0] // length + self.ends.size) * length)
        group = jnp.searchsorted(moved.ends[:-1], place, "right", method="compare_all")
        row = place + (self.starts - moved.starts)[group]
        return Plain(x.at[row].get(mode="fill", fill_value=0), row < self.ends[group])


def _as_array(operand: Factor) -> tuple[Array, Array | float]:
    """An array for the grouped GEMM, in the shape of the original, and the scale that it lacks."""
    assert not isinstance(operand, LazyTranspose)
    if not isinstance(operand, ScaledTensor):
        return operand, 1.0
    values, rule = operand.data, rule_of(operand)
    if rule.blocks:
        values = block_values(operand).reshape(values.shape)
        values = values.astype(jnp.bfloat16) if rule.fits_bfloat16 else values
    return jnp.moveaxis(values, 0, -1) if operand.columnwise else values, tensor_scale(operand)


@dataclasses.dataclass(frozen=True)
class GroupedGemms:
    """Rows of [tokens, `width`] by kernels of [groups, `width`, N]. All three GEMMs write `dtype`.

    Rows past the last group give zeros. An array may hold anything there, and is masked as it is
    cast. Any other source is computed from such zeros, and so is zero there itself.
    """

    quantizer: Quantizer
    dtype: DTypeLike
    width: int
    groups: Groups

    @property
    def _block_length(self) -> int:
        return max((rule.block_length for rule in self.quantizer.recipe.casts or ()), default=1)

    def cast_rows(
        self, source: Source, role: Role, requests: Sequence[Request], salt: Salt = None
    ) -> list[CastRows]:
        if self.quantizer.recipe.casts is None:
            pairs = zip((x.astype(self.dtype) for x in source.values()), requests, strict=True)
            return [CastRows(x, x if want.columnwise else None) for x, (want, _) in pairs]
        masked = self.groups.source(source.x) if isinstance(source, Plain) else source
        # With one scale the kernel transposes the bytes itself, group by group.
        by_vectors = self.quantizer.rule(role).blocks is not None and self._block_length == 1
        first = [
            (CastRequest(True, by_vectors and want.columnwise), refs) for want, refs in requests
        ]
        cast = self.quantizer(masked, role, first, salt)

        def by_tokens(output: int) -> Factor | None:
            want, refs = requests[output]
            if not want.columnwise:
                return None
            if self._block_length == 1:
                return cast[output].columnwise or cast[output].rowwise
            moved = self.groups.aligned_source(source.values()[output], self._block_length)
            return self.quantizer(moved, role, [(CastRequest(False, True), refs)], salt)[
                0
            ].columnwise

        return [CastRows(done.rowwise, by_tokens(i)) for i, done in enumerate(cast)]

    def cast_kernel(
        self, kernel: Kernel, layer: LayerRef, transposed: bool, for_dgrad: bool
    ) -> tuple[Factor, Factor | None]:
        """The kernel for the forward GEMM, and for the input's gradient."""
        assert not transposed
        casts = self.quantizer.recipe.casts
        if casts is None:
            kernel = kernel.astype(self.dtype)
            return kernel, kernel if for_dgrad else None
        # Blocks along K must not run from one group's matrix into the next.
        if extra := -self.width % self._block_length:
            kernel = jnp.pad(kernel, [(0, 0), (0, extra), (0, 0)])
        # On a mesh, one layout stands for both where it can, and so is gathered once.
        once = casts.kernel.symmetric and (
            bool(casts.kernel.blocks) or meshes.spans_devices(kernel)
        )
        want = CastRequest(once or for_dgrad, not once)
        (done,) = self.quantizer(Plain(kernel), "kernel", [(want, [layer])])
        return done.operand(columnwise=not once), done.rowwise if for_dgrad else None

    def _gemm(self, which: Gemm, lhs: Factor, rhs: Factor) -> Array:
        (a, a_scale), (b, b_scale), groups = _as_array(lhs), _as_array(rhs), self.groups
        turned = False
        if which == "wgrad":
            groups = groups.aligned(self._block_length) if self._block_length > 1 else groups
        elif isinstance(rhs, ScaledTensor) and rhs.columnwise and b.dtype.itemsize == 1:
            b, turned = rhs.data, True
        elif b.shape[1] != self.width:
            b = b[:, : self.width]
        return GROUPED_MATMUL.on(self.quantizer.backend, self.quantizer.call_site(which))(
            a,
            b,
            groups.starts,
            groups.ends,
            jnp.asarray(a_scale * b_scale, jnp.float32),
            which=which,
            turned=turned,
            out_dtype=self.dtype,
            fast_accumulation=self.quantizer.accumulates_fast(which),
        )

    def fprop(
        self, x: Factor, kernel: Factor, bias: Array | None, residual: Rows | None, dtype: DTypeLike
    ) -> Rows:
        assert bias is None and residual is None, "the grouped GEMM has no epilogue"
        return self._gemm("fprop", x, kernel).astype(dtype)

    def saveable(self, y: Rows) -> Rows:
        return as_dot_result(y)

    def dgrad(self, dy: Factor, kernel: Factor, addend: Rows | None, dtype: DTypeLike) -> Rows:
        dx = self._gemm("dgrad", dy, kernel).astype(dtype)
        return dx if addend is None else dx + addend

    def wgrad(self, x: Factor, dy: Factor, transposed: bool, dtype: DTypeLike) -> Kernel:
        """In the dtype of the stage's results, which are all that the kernel writes."""
        assert not transposed
        return self._gemm("wgrad", x, dy)
