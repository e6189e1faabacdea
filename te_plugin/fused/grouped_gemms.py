"""How a stage casts and multiplies when its rows come in groups, each with a matrix of its own."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float32

from te_plugin.fused.dense_gemms import CastRows, Factor, Kernel, Request, Rows, Salt
from te_plugin.fused.quantizer import Quantizer
from te_plugin.fused.scale_marks import LayerRef
from te_plugin.ops.activation.op import ACTIVATE
from te_plugin.ops.cast.types import CastRequest
from te_plugin.ops.grouped_matmul.hopper import takes_bytes
from te_plugin.ops.grouped_matmul.op import GROUPED_MATMUL
from te_plugin.ops.grouped_matmul.types import Groups, Operand, RowBias, RowIndex
from te_plugin.ops.segment_sum.op import SEGMENT_SUM
from te_plugin.quant.formats import Gemm, Role
from te_plugin.quant.pytrees import static
from te_plugin.quant.scaled_tensor import (
    LazyTranspose,
    ScaledTensor,
    block_values,
    rule_of,
    tensor_scale,
)
from te_plugin.quant.sources import Activated, Gathered, Plain, Source
from te_plugin.runtime.markers import as_dot_result
from te_plugin.sharding import meshes


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Lookup:
    """For each row, one of `count` tokens or biases, or -1."""

    index: RowIndex
    count: int = static()

    def reached(self) -> Bool[Array, " count"]:
        # XLA counts a maximum of integers as deterministic, and so never runs this as a loop.
        marks = jnp.zeros(self.count, jnp.int32)
        return marks.at[self.index].max(1, mode="drop", wrap_negative_indices=False) > 0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Grouping:
    """A stage's groups of rows, and what they are made of.

    With `read`, its input is tokens, and each row is one of them. A row's gradient goes back to the
    token in `returned`. With `summed`, its result is tokens, and each row is added to one of them.
    `biases` has the bias of each row, for each projection. The groups are `aligned` if each is a
    whole number of the recipe's blocks.
    """

    groups: Groups
    read: Lookup | None = None
    returned: Lookup | None = None
    summed: Lookup | None = None
    biases: tuple[Lookup | None, ...] = ()
    aligned: bool = static(default=False)

    def bias_of(self, projection: int, table: Array | None) -> RowBias | None:
        picks = self.biases[projection]
        return None if table is None or picks is None else RowBias(table, picks.index)


@dataclasses.dataclass(frozen=True)
class GroupedGemms:
    """Rows of [rows, `width`] by kernels of [groups, `width`, N]. All three GEMMs write `dtype`.

    Rows past the last group give zeros. An array may hold anything there, and is masked as it is
    cast. Any other source is computed from such zeros, and so is finite there.

    Tokens are cast once, and the GEMMs gather their rows as they read them.
    """

    quantizer: Quantizer
    dtype: DTypeLike
    width: int
    grouping: Grouping

    def _tokens(self, role: Role) -> Lookup | None:
        return {"input": self.grouping.read, "grad": self.grouping.summed}.get(role)

    def _computed(self, source: Source) -> tuple[Sequence[Rows], Array | None]:
        """The source's values, and the gradient of its factor if it has one."""
        if not isinstance(source, Activated):
            return source.values(), None
        return ACTIVATE.on(self.quantizer.backend)(source)

    def cast_rows(
        self, source: Source, role: Role, requests: Sequence[Request], salt: Salt = None
    ) -> list[CastRows]:
        """The first result has the gradient of the source's factor."""
        if self.quantizer.recipe.casts is None:
            values, factor_grad = self._computed(source)
            pairs = zip((x.astype(self.dtype) for x in values), requests, strict=True)
            return [
                CastRows(x, x if want.columnwise else None, None, None if i else factor_grad)
                for i, (x, (want, _)) in enumerate(pairs)
            ]
        groups, tokens, length = (
            self.grouping.groups,
            self._tokens(role),
            self.quantizer.block_length,
        )
        masked = source
        if isinstance(source, Plain):
            masked = Plain(source.x, tokens.reached() if tokens else groups.holds(len(source.x)))
        # With one scale the GEMM transposes the bytes itself, group by group.
        in_place = length == 1 or (self.grouping.aligned and not tokens)
        both = in_place and self.quantizer.rule(role).blocks is not None
        weighted = isinstance(source, Activated) and source.has_factor_gradient
        first = [
            (CastRequest(True, both and want.columnwise, False, weighted and i == 0), refs)
            for i, (want, refs) in enumerate(requests)
        ]
        # A guess would leave room unused in the common scale that the weights' gradient takes.
        cast = self.quantizer.with_input(sampled=False)(masked, role, first, salt)
        by_tokens = [done.columnwise or done.rowwise for done in cast]
        if not in_place and any(want.columnwise for want, _ in requests):
            # Blocks run along an expert's rows, and none may hold two experts' rows.
            assert isinstance(source, Plain | Activated)
            index = tokens.index if tokens else jnp.arange(len(source.x), dtype=jnp.int32)
            index = index if self.grouping.aligned else groups.spread(index, length, -1)
            second = [(CastRequest(False, want.columnwise), refs) for want, refs in requests]
            again = self.quantizer(Gathered(index, source), role, second, salt)
            by_tokens = [done.columnwise for done in again]
        return [
            CastRows(done.rowwise, kept if want.columnwise else None, None, done.factor_grad)
            for done, kept, (want, _) in zip(cast, by_tokens, requests, strict=True)
        ]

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
        if extra := -self.width % self.quantizer.block_length:
            kernel = jnp.pad(kernel, [(0, 0), (0, extra), (0, 0)])
        # On a mesh, one layout stands for both where it can, and so is gathered once.
        once = casts.kernel.symmetric and meshes.spans_devices(kernel)
        want = CastRequest(once or for_dgrad, not once)
        (done,) = self.quantizer(Plain(kernel), "kernel", [(want, [layer])])
        return done.operand(columnwise=not once), done.rowwise if for_dgrad else None

    def _operand(self, factor: Factor, role: Role, which: Gemm) -> tuple[Operand, Array | float]:
        """It also gives the scale that the operand lacks."""
        assert not isinstance(factor, LazyTranspose)
        tokens, moved = self._tokens(role), which == "wgrad" and self.quantizer.block_length > 1
        index = tokens.index if tokens and not moved else None
        if not isinstance(factor, ScaledTensor):
            return Operand(index, factor), 1.0
        data, turned, rule = factor.data, factor.columnwise, rule_of(factor)
        if rule.per_token:
            return Operand(index, data, row_scales=factor.scale_inv.ravel()), 1.0
        scales, block = None, (1, 1)
        if not all(map(takes_bytes, self.quantizer.recipe.casts or ())):
            data = block_values(factor).reshape(data.shape)
            data = data.astype(jnp.bfloat16) if rule.fits_bfloat16 else data
            data, turned = jnp.moveaxis(data, 0, -1) if turned else data, False
        elif rule.blocks:
            scales, block = factor.scale_inv, (rule.blocks.width, rule.blocks.length)
            scales, block = (
                (jnp.moveaxis(scales, 0, -1), block[::-1]) if turned else (scales, block)
            )
        if role == "kernel":
            data = lax.slice_in_dim(data, 0, self.width, axis=1 + turned)
            scales = None if scales is None else scales[:, : -(-self.width // block[0])]
        return Operand(index, data, scales, turned, block), tensor_scale(factor)

    def _gemm(
        self, which: Gemm, pairs: Sequence[tuple[Factor, Factor]], bias: RowBias | None = None
    ) -> Array:
        site, groups = self.quantizer.call_site(which), self.grouping.groups
        lhs, rhs = (
            [self._operand(pair[side], role, which) for pair in pairs]  # type: ignore[arg-type]
            for side, role in enumerate(site.roles)
        )
        # One expert may get all the rows.
        depth = lhs[0][0].shape[which != "wgrad"]
        moved = which == "wgrad" and self.quantizer.block_length > 1
        return GROUPED_MATMUL.on(self.quantizer.backend, site)(
            [operand for operand, _ in lhs],
            [operand for operand, _ in rhs],
            jnp.array([a * b for (_, a), (_, b) in zip(lhs, rhs, strict=True)], jnp.float32),
            groups.aligned(self.quantizer.block_length) if moved else groups,
            bias,
            which=which,
            out_dtype=self.dtype,
            fast_accumulation=self.quantizer.accumulates_fast(which, depth),
        )

    def _summed(
        self, rows: Rows, tokens: Lookup | None, addend: Rows | None, dtype: DTypeLike
    ) -> Rows:
        if tokens is None:
            return rows.astype(dtype) if addend is None else rows.astype(dtype) + addend
        total = SEGMENT_SUM.on(self.quantizer.backend)
        return total(rows, tokens.index, addend, segments=tokens.count, dtype=dtype)

    def fprop(
        self,
        x: Factor,
        kernel: Factor,
        bias: RowBias | None,
        residual: Rows | None,
        dtype: DTypeLike,
    ) -> Rows:
        y = self._gemm("fprop", [(x, kernel)], bias)
        return self._summed(y, self.grouping.summed, residual, dtype)

    def saveable(self, y: Rows) -> Rows:
        return as_dot_result(y)

    def dgrad(
        self, pairs: Sequence[tuple[Factor, Factor]], addend: Rows | None, dtype: DTypeLike
    ) -> Rows:
        """The pairs are those of one source, so they are alike, and one GEMM adds them."""
        return self._summed(self._gemm("dgrad", pairs), self.grouping.returned, addend, dtype)

    def wgrad(self, x: Factor, dy: Factor, transposed: bool, dtype: DTypeLike) -> Kernel:
        """In the dtype of the stage's results, which are all that the kernel writes."""
        assert not transposed
        return self._gemm("wgrad", [(x, dy)])

    def bias_gradient(self, source: Source, output: int, projection: int) -> Float32[Array, "_ n"]:
        """A product, because the gradient of a gather adds in no fixed order on GPUs."""
        dy, picks = self._computed(source)[0][output], self.grouping.biases[projection]
        assert picks is not None
        one_hot = jax.nn.one_hot(picks.index, picks.count, dtype=dy.dtype, axis=0)
        dy = jnp.where(picks.index[:, None] >= 0, dy, 0) if isinstance(source, Plain) else dy
        exact = lax.Precision.HIGHEST if dy.dtype == jnp.float32 else None
        return jnp.matmul(one_hot, dy, precision=exact, preferred_element_type=jnp.float32)
