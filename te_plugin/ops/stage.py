"""A stage: one cast input and the projections that read it, as a forward and a backward half."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.typing import DTypeLike

from te_plugin.numerics.scaled_tensor import Quantized, ScaledTensor, Wanted
from te_plugin.numerics.sources import Plain, Source
from te_plugin.ops.delayed import Place, Reader, cast_operand
from te_plugin.ops.matmul import as_dot_result, scaled_matmul
from te_plugin.recipe import Recipe
from te_plugin.registry import REFERENCE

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

    input: ScaledTensor | None
    kernels: tuple[ScaledTensor | None, ...]
    layers: tuple[Any, ...]


class Owed(NamedTuple):
    """The operands of a stage's weight-gradient GEMMs, and its bias gradients."""

    input: ScaledTensor | None
    cotangents: list[ScaledTensor | None]
    biases: list[jax.Array | None]


def _pinned(done: Quantized, pin: Pin) -> Quantized:
    return done if done.rowwise is None else done._replace(rowwise=pin(done.rowwise))


@dataclasses.dataclass(frozen=True)
class Stage:
    """`dtype` is that of the input as the stock matmuls saw it."""

    projections: tuple[Projection, ...]
    recipe: Recipe
    backend: str
    dtype: DTypeLike
    pin: Pin = unpinned

    def _cast(
        self, source: Source, operand: str, outputs: Sequence[tuple[Wanted, Sequence[Reader]]]
    ) -> tuple[Quantized, ...]:
        rule = getattr(self.recipe.casts, operand)
        return cast_operand(self.backend, source, operand, rule, outputs)

    def _readers(self, layers: Sequence[Any]) -> list[Reader]:
        return [
            (projection.place, 0 if layer is None else layer)
            for projection, layer in zip(self.projections, layers, strict=True)
        ]

    def _gemm(self, which: str, *arrays: Any, out_dtype: DTypeLike) -> jax.Array:
        fast = getattr(self.recipe.fast_accumulation, which)
        return scaled_matmul(self.backend, *arrays, out_dtype=out_dtype, fast_accumulation=fast)

    def forward(
        self, source: Source, weights: Sequence[Weights], needs: Needs
    ) -> tuple[list[jax.Array], Saved]:
        layers = tuple(w.layer for w in weights)
        readers = self._readers(layers)
        wanted = Wanted(rowwise=True, columnwise=any(need.kernel for need in needs.weights))
        (x,) = self._cast(source, "input", [(wanted, readers)])
        lhs = _pinned(x, self.pin).operand(self.dtype, columnwise=False)
        outputs, kernels = [], []
        for projection, w, reader in zip(self.projections, weights, readers, strict=True):
            flipped = projection.transposed
            wanted = Wanted(rowwise=flipped or needs.input, columnwise=not flipped or needs.input)
            (kernel,) = self._cast(Plain(w.kernel), "kernel", [(wanted, [reader])])
            rhs = kernel.operand(w.kernel.dtype, columnwise=not flipped)
            y = self._gemm("fprop", lhs, rhs, w.bias, w.residual, out_dtype=projection.out_dtype)
            outputs.append(projection.pin(y if self.backend == REFERENCE else as_dot_result(y)))
            kernels.append(kernel.operand(w.kernel.dtype, columnwise=flipped))
        return outputs, Saved(x.operand(self.dtype, columnwise=True), tuple(kernels), layers)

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
            for i, dy in zip(members, self._cast(source, "grad", outputs), strict=True):
                if needs.input:
                    lhs = _pinned(dy, self.projections[i].pin).operand(dtype, columnwise=False)
                    dx = self._gemm("dgrad", lhs, saved.kernels[i], None, dx, out_dtype=dtype)
                owed.cotangents[i], owed.biases[i] = (
                    dy.operand(dtype, columnwise=True),
                    dy.column_sum,
                )
        return None if dx is None else self.pin(dx), owed

    def weight_gradients(self, owed: Owed) -> tuple[Weights, ...]:
        def kernel(projection: Projection, dy: ScaledTensor) -> jax.Array:
            lhs, rhs = (dy, owed.input) if projection.transposed else (owed.input, dy)
            return self._gemm("wgrad", lhs, rhs, None, None, out_dtype=projection.kernel_dtype)

        parts = zip(self.projections, owed.cotangents, owed.biases, strict=True)
        return tuple(Weights(dy and kernel(projection, dy), bias) for projection, dy, bias in parts)
