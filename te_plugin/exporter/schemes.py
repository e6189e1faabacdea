"""The FP8 schemes of the compressed-tensors format, which vLLM and Transformers both load."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence

from jaxtyping import PyTree

from te_plugin.errors import FallbackWarning, UsageError
from te_plugin.exporter.uses import KernelCast
from te_plugin.quant.formats import E4M3, E8M0, WHOLE, Blocks

# vLLM joins each of these into one matrix, which has one scheme.
_JOINED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3"))


@dataclasses.dataclass(frozen=True, eq=False)
class Scheme:
    """A scale serves that many rows and columns, or WHOLE rows."""

    rows: int
    columns: int
    format: str
    weights: Mapping[str, PyTree]
    inputs: Mapping[str, PyTree]

    def group(self, targets: Sequence[str]) -> dict[str, PyTree]:
        fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
        return {
            "targets": list(targets),
            "format": self.format,
            "weights": {**fp8, "dynamic": False, **self.weights},
            "input_activations": {**fp8, "dynamic": True, **self.inputs},
        }


# A tensor's one scale is repeated for each row. Under the strategy "tensor", vLLM would round
# query, key and value again, to the largest of their scales.
_BY_ROW = Scheme(1, WHOLE, "float-quantized", {"strategy": "channel"}, {"strategy": "token"})
_BY_TILE = Scheme(
    128,
    128,
    "float-quantized",
    {"strategy": "block", "block_structure": [128, 128]},
    {"strategy": "group", "group_size": 128},
)
# Transformers cannot cut an input into groups that do not divide it.
_BY_RAGGED_TILE = dataclasses.replace(_BY_TILE, inputs=_BY_ROW.inputs)
_MX = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
_SCHEMES = {
    None: _BY_ROW,
    Blocks(WHOLE): _BY_ROW,
    Blocks(128, square=True): _BY_TILE,
    Blocks(32, scale_dtype=E8M0): Scheme(1, 32, "mxfp8-quantized", _MX, _MX),
}


def refusal(path: str, cause: str, repair: str = "") -> UsageError:
    exempt = "give that layer the recipe BF16 with a rule, which exports it unquantized"
    advice = f"{repair}, or {exempt}" if repair else exempt[0].upper() + exempt[1:]
    return UsageError(f"Cannot export {path!r}: {cause}. {advice}.")


def scheme_of(cast: KernelCast) -> Scheme:
    rule, path, factor = cast.rule, cast.weight.path, cast.track.factor
    other = "Swap the model with Float8CurrentScaling for the export"
    if rule.dtype != E4M3:
        raise refusal(path, f"it is cast to {rule.dtype}, and FP8 loaders take E4M3", other)
    if rule.blocks not in _SCHEMES:
        tiles = "Use Float8BlockScaling with w_block_scaling_dim=2"
        raise refusal(path, "no FP8 scheme that both loaders know has its blocks", tiles)
    if factor < 0 or (factor != 1 and rule.blocks and rule.blocks.scale_dtype == E8M0):
        cause = f"it is multiplied by {factor:g} before its cast, which its scales cannot undo"
        raise refusal(path, cause, "Multiply the stored weight")
    scheme, depth = _SCHEMES[rule.blocks], len(cast.track.dims[-1 if cast.transposed else -2])
    if not scheme.columns or depth % scheme.columns == 0:
        return scheme
    if scheme is not _BY_TILE:
        cause = f"its {depth} inputs are no multiple of {scheme.columns}, which loaders need"
        raise refusal(path, cause, other)
    return _BY_RAGGED_TILE


def warn_of_mixed_joins(projections: Mapping[str, Scheme | None]) -> None:
    for name in projections:
        parent, dot, own = name.rpartition(".")
        for members in (members for members in _JOINED if own == members[0]):
            names = [parent + dot + member for member in members]
            if len({projections[each] for each in names if each in projections}) > 1:
                message = (
                    f"vLLM will not load this export: it joins {', '.join(names)}, which are not "
                    "quantized alike. Give them one recipe with a rule."
                )
                return warnings.warn(message, FallbackWarning, stacklevel=4)


def quantization_config(projections: Mapping[str, Scheme | None]) -> dict[str, PyTree]:
    """`projections` has each one's scheme by its module's name, or None if it is not quantized."""
    schemes = list(dict.fromkeys(filter(None, projections.values())))
    formats = {scheme.format for scheme in schemes}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {
            f"group_{i}": scheme.group([name for name, own in projections.items() if own is scheme])
            for i, scheme in enumerate(schemes)
        },
        "ignore": [name for name, own in projections.items() if own is None],
    }
