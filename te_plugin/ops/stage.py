"""A stage: one cast input and the projections that read it, as a forward and a backward half."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.typing import DTypeLike

from te_plugin.numerics.quantized import Quantized, Wanted
from te_plugin.numerics.scaled_tensor import Operand
from te_plugin.numerics.sources import Plain, Source
from te_plugin.ops.caster import Caster, salt_of
from te_plugin.ops.delayed import Place, Reader
from te_plugin.ops.matmul import as_dot_result, scaled_matmul
from te_plugin.registry import REFERENCE
from te_plugin.sharding.meshes import is_on_mesh, spans_devices

# Applies the sharding constraints that the model put on a tensor which fusion has swallowed.
Pin = Callable[[jax.Array], jax.Array]


def unpinned(x: jax.Array) -> jax.Array:
    return x


@dataclasses.dataclass(frozen=True)
class Projection:
    """`transposed` means that the kernel is [out, in]."""

    place: Place
    out_dtype: DTypeLike
    kernel_dtype: DTypeLike
    transposed: bool = False
    pin: Pin = unpinned


class Weights(NamedTuple):
    """A projection's arrays, or a fact about each. `layer` is its index in a scanned stack."""

    kernel: Any
    bias: Any = None
    residual: Any = None
    layer: Any = None


class Needs(NamedTuple):
    """Which gradients the backward half must give."""

    input: bool
    weights: tuple[Weights, ...]


class Saved(NamedTuple):
    """The quantized operands, laid out for the backward GEMMs. The input itself is not kept."""

    input: Operand | None
    kernels: tuple[Operand | None, ...]
    layers: tuple[Any, ...]
    salt: Any


class Owed(NamedTuple):
    """The operands of a stage's weight-gradient GEMMs, and its bias gradients."""

    input: Operand | None
    cotangents: list[Operand | None]
    biases: list[jax.Array | None]


def _pinned(done: Quantized, pin: Pin) -> Quantized:
    rowwise = done.rowwise and dataclasses.replace(done.rowwise, data=pin(done.rowwise.data))
    return done._replace(rowwise=rowwise)


@dataclasses.dataclass(frozen=True)
class Stage:
    """`dtype` is that of the input as the stock matmuls saw it."""

    projections: tuple[Projection, ...]
    caster: Caster
    dtype: DTypeLike
    pin: Pin = unpinned

    def _cast(
        self,
        source: Source,
        operand: str,
        outputs: Sequence[tuple[Wanted, Sequence[Reader]]],
        salt: Any = None,
        transposed: bool = False,
    ) -> tuple[Quantized, ...]:
        """On a mesh, one layout stands for both where it can, and so is gathered once."""
        if getattr(self.caster.recipe.casts, operand).symmetric and spans_devices(source):
            outputs = [
                (Wanted(want.rowwise or want.columnwise, False, want.column_sum), readers)
                for want, readers in outputs
            ]
        return self.caster(source, operand, outputs, salt, transposed=transposed)

    def _readers(self, layers: Sequence[Any]) -> list[Reader]:
        return [
            (projection.place, 0 if layer is None else layer)
            for projection, layer in zip(self.projections, layers, strict=True)
        ]

    def _gemm(self, which: str, *arrays: Any, swapped: bool = False, **dtypes: Any) -> jax.Array:
        return scaled_matmul(
            self.caster.backend,
            *arrays,
            **dtypes,
            fast_accumulation=getattr(self.caster.recipe.fast_accumulation, which),
            caller=self.caster.caller_of(which, swapped),
        )

    def forward(
        self, source: Source, weights: Sequence[Weights], needs: Needs
    ) -> tuple[list[jax.Array], Saved]:
        layers = tuple(w.layer for w in weights)
        readers, trained = self._readers(layers), any(need.kernel for need in needs.weights)
        (x,) = self._cast(source, "input", [(Wanted(True, trained), readers)])
        x = _pinned(x, self.pin)
        outputs, kernels, used = [], [], [x.rowwise]
        for projection, w, reader in zip(self.projections, weights, readers, strict=True):
            flipped = projection.transposed
            wanted = Wanted(rowwise=flipped or needs.input, columnwise=not flipped or needs.input)
            (kernel,) = self._cast(Plain(w.kernel), "kernel", [(wanted, [reader])], None, flipped)
            used.append(kernel.operand(columnwise=not flipped))
            y = self._gemm(
                "fprop", x.rowwise, used[-1], w.bias, w.residual, out_dtype=projection.out_dtype
            )
            y = projection.pin(y)
            is_dot = self.caster.backend == REFERENCE and not is_on_mesh(y)
            outputs.append(y if is_dot else as_dot_result(y))
            kernels.append(kernel.operand(columnwise=flipped) if needs.input else None)
        kept = x.operand(columnwise=True) if trained else None
        return outputs, Saved(kept, tuple(kernels), layers, salt_of(used))

    def backward(
        self,
        saved: Saved,
        needs: Needs,
        cotangents: Sequence[tuple[Source, tuple[int, ...]]],
        addend: jax.Array | None,
        dtype: DTypeLike,
    ) -> tuple[jax.Array | None, Owed]:
        """The input's gradient in `dtype`, on top of `addend`, and what the weights' will need.

        Each cotangent is a source, with the projections that its values belong to.
        """
        readers, count = self._readers(saved.layers), len(self.projections)
        dx, owed = addend, Owed(saved.input, [None] * count, [None] * count)
        for source, members in cotangents:
            wanted = [
                Wanted(needs.input, needs.weights[i].kernel, bool(needs.weights[i].bias))
                for i in members
            ]
            if not any(map(any, wanted)):
                continue
            outputs = [(want, [readers[i]]) for want, i in zip(wanted, members, strict=True)]
            for i, dy in zip(members, self._cast(source, "grad", outputs, saved.salt), strict=True):
                dy = _pinned(dy, self.projections[i].pin)
                if needs.input:
                    operands = dy.rowwise, saved.kernels[i], None, dx
                    dx = self._gemm("dgrad", *operands, out_dtype=dtype, sent_dtype=self.dtype)
                if needs.weights[i].kernel:
                    owed.cotangents[i] = dy.operand(columnwise=True)
                owed.biases[i] = dy.column_sum
        return None if dx is None else self.pin(dx), owed

    def weight_gradients(self, owed: Owed) -> tuple[Weights, ...]:
        def kernel(projection: Projection, dy: Operand) -> jax.Array:
            swapped, dtype = projection.transposed, projection.kernel_dtype
            lhs, rhs = (dy, owed.input) if swapped else (owed.input, dy)
            # Shards add theirs in stock's dtype. It is widened only after XLA has sliced the sum.
            sent = self.dtype if spans_devices(dy) else dtype
            share = self._gemm("wgrad", lhs, rhs, None, None, out_dtype=sent, swapped=swapped)
            return share.astype(dtype)

        parts = zip(self.projections, owed.cotangents, owed.biases, strict=True)
        return tuple(Weights(dy and kernel(projection, dy), bias) for projection, dy, bias in parts)
