"""Casts the operands of projections as their recipe says, wherever they are on the mesh."""

import dataclasses
import zlib
from collections.abc import Sequence
from typing import Any

import jax

from te_plugin.numerics import rounding
from te_plugin.numerics.quantized import Given, Quantized, Wanted
from te_plugin.numerics.scaled_tensor import ScaledTensor
from te_plugin.numerics.sources import Source
from te_plugin.ops import delayed
from te_plugin.ops.casting import Across, cast
from te_plugin.ops.delayed import Reader
from te_plugin.ops.observing import Sighting, observer
from te_plugin.recipe import Recipe
from te_plugin.sharding import meshes
from te_plugin.sharding.wrapper import Caller

_ROLES = {"fprop": ("input", "kernel"), "dgrad": ("grad", "kernel"), "wgrad": ("input", "grad")}


def salt_of(operands: Any) -> jax.Array | None:
    """Bits of a step's own data, so that even a constant gradient is rounded afresh each step."""
    tensors = jax.tree.leaves(operands, lambda x: isinstance(x, ScaledTensor))
    scales = [getattr(tensor, "global_scale_inv", None) for tensor in tensors]
    return None if any(scale is None for scale in scales) else rounding.fold(0, *scales)


@dataclasses.dataclass(frozen=True)
class Caster:
    """With `strict`, a sharding that forces a gather is an error.

    `input_axes` and `kernel_axes` are those of an enclosing shard_map along which each differs.
    """

    recipe: Recipe
    backend: str
    strict: bool = False
    input_axes: frozenset[Any] = frozenset()
    kernel_axes: frozenset[Any] = frozenset()

    def splitting(self, inputs: Sequence[Any], kernels: Sequence[Any]) -> "Caster":
        axes = meshes.splitting_axes(*inputs), meshes.splitting_axes(*kernels)
        return dataclasses.replace(self, input_axes=axes[0], kernel_axes=axes[1])

    def caller_of(self, gemm: str, swapped: bool = False) -> Caller:
        return Caller(_ROLES[gemm][:: -1 if swapped else 1], self.strict)

    def _across(self, operand: str, transposed: bool) -> Across:
        """An axis of only the input splits the tokens, and one of only the kernel the features."""
        x, w = self.input_axes, self.kernel_axes
        every, rows, width = {
            "input": (x, x - w, ()),
            "kernel": (w, w - x, ()) if transposed else (w, (), w - x),
            "grad": (x | w, x - w, w - x),
        }[operand]
        return Across(*map(meshes.ordered, (every, rows, width)))

    def __call__(
        self,
        source: Source,
        operand: str,
        outputs: Sequence[tuple[Wanted, Sequence[Reader]]],
        salt: jax.Array | None = None,
        *,
        transposed: bool = False,
    ) -> tuple[Quantized, ...]:
        """Casts each output of a source once, for all the projections that read it."""
        rule = getattr(self.recipe.casts, operand)

        def sites(readers: Sequence[Reader]) -> list[tuple[delayed.Site, Any]]:
            return [(delayed.Site(p, operand, rule, self.backend), layer) for p, layer in readers]

        def given(readers: Sequence[Reader]) -> Given:
            # Readers of one tensor record the same amaxes, so the first one's scale serves all.
            site, layer = sites(readers)[0]
            if rule.seed is None:
                return Given(delayed.read_scale_p.bind(layer, site=site) if rule.history else None)
            where = zlib.crc32(f"{site.place.name}/{site.place.path}".encode())
            return Given(key=rounding.fold(rule.seed, where, layer, 0 if salt is None else salt))

        results = cast(
            self.backend,
            source,
            tuple(given(readers) for _, readers in outputs),
            rule=rule,
            wanted=tuple(want for want, _ in outputs),
            across=self._across(operand, transposed),
            caller=Caller((operand,), self.strict),
        )
        if observe := observer.value:
            for values, done, (_, readers) in zip(source.values(), results, outputs, strict=True):
                tensors = tuple(filter(None, (done.rowwise, done.columnwise)))
                for place, layer in readers if tensors and values.size else ():
                    observe(Sighting(place, layer, operand, rule, values, tensors))
        if rule.history is None:
            return results
        return tuple(
            delayed.recorded(done, sites(readers))
            for done, (_, readers) in zip(results, outputs, strict=True)
        )
