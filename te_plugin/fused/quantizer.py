"""Casts the operands of projections as their recipe says, wherever they are on the mesh."""

import dataclasses
import zlib
from collections.abc import Sequence

import jax
from jaxtyping import Array, PyTree, UInt32

from te_plugin.fused import scale_marks
from te_plugin.fused.observer import CastRecord
from te_plugin.fused.scale_marks import LayerIndex, LayerRef, ScaleSite
from te_plugin.ops.cast.op import cast
from te_plugin.ops.cast.types import CastRequest, CastResult, Results, ScaleInputs
from te_plugin.quant import rounding
from te_plugin.quant.formats import Cast, Gemm, Role
from te_plugin.quant.scaled_tensor import ScaledTensor
from te_plugin.quant.sources import Source
from te_plugin.recipe import Recipe
from te_plugin.runtime.contexts import observer
from te_plugin.runtime.resolver import Backend
from te_plugin.sharding import meshes
from te_plugin.sharding.meshes import Axes
from te_plugin.sharding.wrapper import CallSite

_ROLES = {"fprop": ("input", "kernel"), "dgrad": ("grad", "kernel"), "wgrad": ("input", "grad")}


def salt_of(operands: PyTree) -> UInt32[Array, ""] | None:
    """Bits of a step's own data, so that even a constant gradient is rounded afresh each step."""
    tensors = jax.tree.leaves(operands, lambda x: isinstance(x, ScaledTensor))
    scales = [getattr(tensor, "global_scale_inv", None) for tensor in tensors]
    present = [scale for scale in scales if scale is not None]
    return rounding.fold(0, *present) if len(present) == len(scales) else None


@dataclasses.dataclass(frozen=True)
class Quantizer:
    """With `strict`, a sharding that forces a gather is an error.

    `axes` are those of an enclosing shard_map along which its operands differ.
    """

    recipe: Recipe
    backend: Backend
    strict: bool = False
    axes: Axes = ()
    _input: Cast | None = None

    def rule(self, role: Role) -> Cast:
        return self._input if role == "input" and self._input else getattr(self.recipe.casts, role)

    @property
    def per_token(self) -> bool:
        return bool(self.recipe.casts) and self.rule("input").per_token

    def with_input(self, **changes: PyTree) -> "Quantizer":
        """With those fields changed in the cast of an input."""
        return dataclasses.replace(self, _input=dataclasses.replace(self.rule("input"), **changes))

    @property
    def block_length(self) -> int:
        return max((rule.block_length for rule in self.recipe.casts or ()), default=1)

    def accumulates_fast(self, gemm: Gemm, depth: int) -> bool:
        return self.recipe.fast_accumulation.holds_for(gemm, depth)

    def splitting(self, *operands: Array) -> "Quantizer":
        return dataclasses.replace(self, axes=meshes.ordered(meshes.splitting_axes(*operands)))

    def call_site(self, gemm: Gemm, swapped: bool = False) -> CallSite:
        return CallSite(_ROLES[gemm][:: -1 if swapped else 1], self.strict)

    def rounding_key(
        self, role: Role, ref: LayerRef, salt: UInt32[Array, ""] | None
    ) -> UInt32[Array, ""] | None:
        """For a cast that rounds stochastically."""
        if (seed := self.rule(role).seed) is None:
            return None
        where = zlib.crc32(f"{ref.weight.name}/{ref.weight.path}".encode())
        return rounding.fold(seed, where, ref.layer, 0 if salt is None else salt)

    def _sites(self, role: Role, readers: Sequence[LayerRef]) -> list[tuple[ScaleSite, LayerIndex]]:
        rule = self.rule(role)
        return [(ScaleSite(w, role, rule, self.backend.name), layer) for w, layer in readers]

    def scale_inputs(
        self, role: Role, readers: Sequence[LayerRef], salt: UInt32[Array, ""] | None = None
    ) -> ScaleInputs:
        # Readers of one tensor record the same amaxes, so one scale serves all.
        site, layer = min(self._sites(role, readers), key=lambda pair: pair[0].weight.optional)
        if site.rule.seed is not None:
            return ScaleInputs(key=self.rounding_key(role, LayerRef(site.weight, layer), salt))
        stored = scale_marks.read_scale_p.bind(layer, site=site) if site.rule.history else None
        return ScaleInputs(stored)

    def recorded(self, done: CastResult, role: Role, readers: Sequence[LayerRef]) -> CastResult:
        if self.rule(role).history is None:
            return done
        return scale_marks.recorded(done, self._sites(role, readers))

    def __call__(
        self,
        source: Source,
        role: Role,
        requests: Sequence[tuple[CastRequest, Sequence[LayerRef]]],
        salt: UInt32[Array, ""] | None = None,
        *,
        amaxes: Sequence[Array] = (),
        transposed: bool = False,
    ) -> Results:
        """Casts each value of a source once, for all the projections that read it.

        `amaxes` has an array for each value, if a GEMM has measured them already. Only an
        observer is told whether a kernel is `transposed`.
        """
        rule = self.rule(role)
        scales = [self.scale_inputs(role, readers, salt) for _, readers in requests]
        for i, amax in enumerate(amaxes):
            scales[i] = scales[i]._replace(amaxes=(amax, None))
        results = cast(
            self.backend,
            source,
            tuple(scales),
            rule=rule,
            wanted=tuple(want for want, _ in requests),
            axes=self.axes,
            site=CallSite((role,), self.strict),
        )
        if observe := observer.value:
            for values, done, (_, readers) in zip(source.values(), results, requests, strict=True):
                tensors = tuple(filter(None, (done.rowwise, done.columnwise)))
                for weight, layer in readers if tensors and values.size else ():
                    observe(CastRecord(weight, layer, role, rule, values, tensors, transposed))
        return tuple(
            self.recorded(done, role, readers)
            for done, (_, readers) in zip(results, requests, strict=True)
        )
