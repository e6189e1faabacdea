"""The cast kernels, which compute their source as they read it."""

import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from te_plugin.ops import ffi
from te_plugin.ops.cast import buffers, reference
from te_plugin.ops.cast.buffers import LAYOUTS
from te_plugin.ops.cast.types import (
    Amaxes,
    CastRequest,
    CastResult,
    Pool,
    Requests,
    Results,
    ScaleInputs,
    Scales,
    layout_of,
)
from te_plugin.quant import examples, guesses
from te_plugin.quant.formats import E2M1, E8M0, WHOLE, Blocks, Cast
from te_plugin.quant.scaled_tensor import ScaledTensor
from te_plugin.quant.sources import (
    Activated,
    Clamps,
    GateGradient,
    Gathered,
    LogitsGradient,
    Normalized,
    Plain,
    Source,
)
from te_plugin.runtime.probes import Capabilities
from te_plugin.runtime.registry import Call

_TILE = 128
_LANES = 8
_LENGTHS = {False: (WHOLE, 16, 32, 128), True: (16, 128)}


def unknown_cast(call: Call, _: Capabilities) -> str | None:
    for rule in call.casts:
        blocks = rule.blocks
        known = not blocks or blocks.length in _LENGTHS[blocks.square]
        if not known or (rule.dtype == E2M1) != bool(blocks and blocks.two_level):
            return f"no kernel casts to {rule.dtype} in {blocks}"
    return None


def _sums_by_tile(source: GateGradient) -> bool:
    """Whether the kernel finds the gate's gradient. It sums whole tiles of two like matrices."""
    alike = source.branch is not None and source.branch.dtype == source.x.dtype
    return alike and math.prod(source.shape[:-1]) % (_TILE * examples.count(source.gate)) == 0


def is_computed(source: Source) -> bool:
    """The kernels gather, clamp and weight rows only in bfloat16. Each dtype is slow to compile."""
    if isinstance(source, Gathered):
        return source.source.x.dtype == jnp.bfloat16
    bare = not isinstance(source, Activated) or (source.factor is None and not source.clamps)
    return bare or source.x.dtype == jnp.bfloat16


class KernelSource:
    """A source as the handlers take it. Its matrices are padded to `cols`."""

    def __init__(self, source: Source) -> None:
        assert is_computed(source)
        self.rows, self.width = math.prod(source.shape[:-1]), source.shape[-1]
        self.cols = ffi.round_up(self.width, _LANES)
        self._attributes: dict[str, ffi.Attribute] = {
            "activation": "",
            "round_to": jnp.dtype(source.dtype).name,
            "clamps": np.array(Clamps(), np.float32),
        }
        self._tokens, vectors = source.shape[:-1], dict[str, Array | None]()
        self._gated = source if isinstance(source, GateGradient) else None
        if isinstance(source, Gathered):
            vectors["index"], source = source.index, source.source
        matrices: dict[str, Array | None] = {"x": source.x}
        if isinstance(source, Normalized):
            prologue = "norm"
            vectors = {name: getattr(source, name) for name in ("mean", "rstd", "gamma", "beta")}
        elif isinstance(source, GateGradient):
            prologue = "gate_grad"
            matrices |= {
                "gate": source.gate,
                "branch": source.branch if _sums_by_tile(source) else None,
            }
        elif isinstance(source, Activated):
            prologue = "activation" if source.linear is None else "gated"
            prologue += "" if source.cotangent is None else "_grad"
            self._attributes["activation"] = source.activation
            matrices |= {"linear": source.linear, "cotangent": source.cotangent}
            vectors["factor"] = source.factor
            self._attributes["clamps"] = np.array(source.clamps or Clamps(), np.float32)
        elif isinstance(source, LogitsGradient):
            prologue, squash = "logits_grad", jnp.float32([source.squash.scale, source.squash.cap])
            vectors = {name: getattr(source, name) for name in ("terms", "labels", "words")}
            vectors["squash"] = squash
        else:
            prologue, vectors["keep"] = "none", source.keep
        self._attributes["prologue"] = prologue
        # Every activation and gradient maps the zeros of this padding to zero, but for a clamp
        # below zero, which the pass does not fuse.
        self._operands = vectors | {
            name: ffi.as_matrix(x, x.ndim - 1, (1, _LANES))
            for name, x in matrices.items()
            if x is not None
        }

    def call(
        self,
        target: str,
        per_output: Sequence[tuple[ffi.Operands, ffi.Results]],
        pool: Pool | None = None,
        /,
        **attributes: ffi.Attribute,
    ) -> list[dict[str, Array]]:
        """Runs a handler, given the further operands and the results of each of the values."""
        operands, results = dict(self._operands), dict[str, jax.ShapeDtypeStruct | None]()
        for output, (given, wanted) in enumerate(per_output):
            operands |= buffers.numbered(output, given)
            results |= buffers.numbered(output, wanted)
        attributes |= self._attributes
        layouts = [name for name, x in buffers.of_kinds(results, *LAYOUTS).items() if x is not None]
        if pool:
            out = buffers.call_pooled(target, operands, results, pool, **attributes)
        elif target == "te_cast" and len(layouts) > 1:
            # With one scale for the tensor, nothing else depends on which layouts are written.
            out = ffi.call_for_what_is_used(target, operands, results, layouts, **attributes)
        else:
            out = ffi.call(target, operands, results, **attributes)
        return [buffers.of_value(output, out) for output in range(len(per_output))]

    def cast_results(self, rule: Cast, want: CastRequest) -> ffi.Results:
        rows, cols = self.rows, self.cols
        return {
            "rowwise": ffi.result((rows, cols), rule.storage, want.rowwise),
            "columnwise": ffi.result((cols, ffi.round_up(rows, 16)), rule.storage, want.columnwise),
            "column_sum": ffi.result((cols,), jnp.float32, want.column_sum),
            "partial_sums": ffi.result((-(-rows // _TILE), cols), jnp.float32, want.column_sum),
            **self.factor_results(want.factor_grad),
        }

    def factor_results(self, wanted: bool) -> ffi.Results:
        return {"factor_grad": ffi.result((-(-self.cols // _TILE), self.rows), jnp.float32, wanted)}

    def factor_gradient(self, out: Mapping[str, Array]) -> Array | None:
        """The kernel leaves a part for each tile of columns."""
        return out["factor_grad"].sum(0).reshape(self._tokens) if "factor_grad" in out else None

    def gate_results(self) -> ffi.Results:
        wanted = self._gated is not None and _sums_by_tile(self._gated)
        return {"gate_grad": ffi.result((self.rows // _TILE, self.cols), jnp.float32, wanted)}

    def gate_gradient(self, out: Mapping[str, Array]) -> Array | None:
        """The kernel leaves a part for each tile of rows, or else leaves it all to XLA."""
        if self._gated is None or "gate_grad" not in out:
            return self._gated.gate_gradient() if self._gated else None
        parts = out["gate_grad"][:, : self.width]
        return parts.reshape(*self._gated.gate.shape[:-1], -1, self.width).sum(-2)

    def trimmed(self, data: Array, rule: Cast, columnwise: bool) -> Array:
        if not columnwise:
            return data[:, : self.width]
        return data[: self.width] if rule.hadamard else data[: self.width, : self.rows]

    def scales_shape(self, blocks: Blocks, columnwise: bool) -> tuple[int, ...]:
        vectors, depth = (self.cols, self.rows) if columnwise else (self.rows, self.cols)
        shape = -(-vectors // blocks.width), -(-depth // (blocks.length or depth))
        return shape[::-1] if blocks.scale_dtype == "float32" else shape


def _per_tensor(
    source: Source,
    scales: Scales,
    rule: Cast,
    wanted: Requests,
    casting: bool,
    pool: Pool | None = None,
) -> list[dict[str, Array]]:
    matrix, per_output = KernelSource(source), list[tuple[ffi.Operands, ffi.Results]]()
    for given, want in zip(scales, wanted, strict=True):
        if given.amaxes[0] is None and isinstance(source, Normalized):
            given = given._replace(amaxes=(source.partial_amax, None))
        operands, results = buffers.for_scale(given, rule, casting)
        own = {**matrix.cast_results(rule, want), **matrix.gate_results()} if casting else {}
        per_output.append((operands, {**own, **results}))
    return matrix.call(
        "te_cast",
        per_output,
        pool,
        format=rule.storage,
        power_of_two=rule.power_of_two,
        least=np.float32(guesses.least_reach(rule)),
        passes="all",
    )


def _by_token(source: Source, given: ScaleInputs, rule: Cast, casting: bool) -> dict[str, Array]:
    # A norm's own kernel casts its result. One that reaches here ran in plain JAX.
    matrix = KernelSource(Plain(*source.values()) if isinstance(source, Normalized) else source)
    results = {
        "data": ffi.result((matrix.rows, matrix.cols), rule.dtype, casting),
        "scale_inv" if casting else "amax": ffi.result(source.shape[:-1], jnp.float32),
    }
    measured = given.amaxes[0]
    sampled = rule.sampled and measured is None
    return matrix.call("te_token_cast", [({"measured": measured}, results)], sampled=sampled)[0]


def _by_blocks(
    source: Source, scales: Scales, rule: Cast, wanted: Requests, casting: bool
) -> list[dict[str, Array]]:
    by_example = isinstance(source, Normalized) and source.examples > 1
    if (by_example or isinstance(source, GateGradient)) and source.x.dtype != jnp.bfloat16:  # type: ignore[union-attr]
        # The block kernel computes these only in bfloat16, as each dtype is slow to compile.
        source = Plain(*source.values())
    blocks, matrix = rule.blocks, KernelSource(source)
    assert blocks
    stored_as = "uint8" if blocks.scale_dtype == E8M0 else blocks.scale_dtype
    amax_shapes = [(), ()] if blocks.length else [(matrix.rows,), (matrix.cols,)]
    per_output: list[tuple[ffi.Operands, ffi.Results]] = []
    for given, want in zip(scales, wanted, strict=True):
        rowwise, columnwise = given.amaxes
        if columnwise is not None and not blocks.length:
            columnwise = ffi.as_matrix(columnwise, 0, (1, _LANES))
        operands = {"key": given.key, "rowwise_amax": rowwise, "columnwise_amax": columnwise}
        results = {**matrix.cast_results(rule, want), **matrix.gate_results()} if casting else {}
        for i, layout in enumerate(LAYOUTS):
            if casting:
                shape = matrix.scales_shape(blocks, bool(i))
                results[f"{layout}_scales"] = ffi.result(shape, stored_as, want[i])
            else:
                results[f"{layout}_amax"] = ffi.result(amax_shapes[i], jnp.float32, want[i])
        per_output.append((operands, results))
    return matrix.call(
        "te_block_cast",
        per_output,
        format=rule.storage,
        length=np.int32(blocks.length),
        square=blocks.square,
        scale_format=blocks.scale_dtype,
        power_of_two=rule.power_of_two,
        hadamard=rule.hadamard,
        stochastic=scales[0].key is not None,
        measure=not casting,
    )


def measure(source: Source, scales: Scales, *, rule: Cast, wanted: Requests) -> tuple[Amaxes, ...]:
    if not is_computed(source):
        return reference.measure(source, scales, rule=rule, wanted=wanted)
    if rule.per_token:
        return ((_by_token(source, scales[0], rule, False)["amax"], None),)
    if isinstance(source, Normalized) and source.partial_amax is not None:
        return ((source.partial_amax, None),)
    if not rule.blocks and scales[0].amaxes[0] is not None:
        return tuple(given.amaxes for given in scales)
    if not rule.blocks:
        outputs = _per_tensor(source, scales, rule, wanted, False)
        return tuple((out["partial_amax"], None) for out in outputs)
    if not any(want.rowwise or want.columnwise for want in wanted):
        return ((None, None),) * len(wanted)
    outputs = _by_blocks(source, scales, rule, wanted, False)
    pairs = [(out.get("rowwise_amax"), out.get("columnwise_amax")) for out in outputs]
    if rule.blocks.length:
        return tuple(pairs)
    *tokens, width = source.shape
    return tuple(
        (None if a is None else a.reshape(tokens), None if b is None else b[:width])
        for a, b in pairs
    )


def encode(
    source: Source, scales: Scales, *, rule: Cast, wanted: Requests, pool: Pool | None = None
) -> Results:
    if not is_computed(source):
        return reference.encode(source, scales, rule=rule, wanted=wanted, pool=pool)
    if rule.per_token:
        out = _by_token(source, scales[0], rule, True)
        data = out["data"][:, : source.shape[-1]]
        return (CastResult(layout_of(source, rule, False, data, out["scale_inv"]), None),)
    matrix, blocks = KernelSource(source), rule.blocks

    def layout(out: dict[str, Array], amaxes: Amaxes, columnwise: bool) -> ScaledTensor | None:
        if (name := LAYOUTS[columnwise]) not in out:
            return None
        data = matrix.trimmed(out[name], rule, columnwise)
        if not blocks:
            return layout_of(source, rule, columnwise, data, out["scale_inv"])
        stored = out[f"{name}_scales"]
        stored = stored.T if blocks.scale_dtype == "float32" else stored
        stored = stored[: -(-data.shape[0] // blocks.width)]
        return layout_of(source, rule, columnwise, data, stored, amaxes[columnwise])

    arguments = source, scales, rule, wanted, True
    outputs = _by_blocks(*arguments) if blocks else _per_tensor(*arguments, pool)
    return tuple(
        CastResult(
            layout(out, given.amaxes, False),
            layout(out, given.amaxes, True),
            out.get("amax"),
            out["column_sum"][: matrix.width] if "column_sum" in out else None,
            matrix.factor_gradient(out),
            matrix.gate_gradient(out),
        )
        for given, out in zip(scales, outputs, strict=True)
    )
