"""Names the dimensions of sources and quantized tensors, for the sharding wrapper."""

import dataclasses
from collections.abc import Sequence

import jax
from jaxtyping import Array, PyTree

from te_plugin.quant.formats import WHOLE
from te_plugin.quant.scaled_tensor import ScaledTensor, rule_of
from te_plugin.quant.sources import GatedSum, Gathered, Source
from te_plugin.sharding.plans import GATHERED_DIM, WHOLE_DIM
from te_plugin.sharding.wrapper import DimNames

WIDTH = "k"
STRADDLING = (
    "Scales are shared by {unit} elements there, and a block must not straddle two shards. Make "
    "each shard a multiple of {unit}, shard another dimension, or use a recipe without blocks."
)


def numbered(letter: str, count: int) -> list[str]:
    return [f"{letter}{i}" for i in range(count)]


def tokens_of(x: Array | Source | GatedSum) -> list[str]:
    return numbered("t", len(x.shape) - 1)


def rows_of(x: Array) -> str:
    return " ".join([*tokens_of(x), WIDTH])


def of_vectors(vectors: Array | None) -> str:
    """A norm's or a gate's. Their leading dimensions are split as those of the tokens are."""
    return WIDTH if vectors is None else rows_of(vectors)


def within_examples(rows: Array | Source, vectors: Array | None) -> list[str]:
    """The token dimensions that a gradient of these vectors is summed over."""
    return tokens_of(rows)[0 if vectors is None else vectors.ndim - 1 :]


def replicated(tree: PyTree[Array]) -> PyTree[str]:
    return jax.tree.map(lambda x: " ".join([WHOLE_DIM] * x.ndim), tree)


def on_every_device(results: PyTree[Array], argument: PyTree[Array], **_: object) -> DimNames:
    """The layout of an op that is not split."""
    return DimNames({"input": replicated(argument)}, replicated(results))


def of_source(source: Source | GatedSum) -> PyTree[str]:
    by_token = " ".join(tokens_of(source))
    read = GATHERED_DIM if isinstance(source, Gathered) else by_token
    names = dict.fromkeys(("mean", "rstd", "keep", "factor", "scale_inv"), read)
    names |= {name: of_vectors(getattr(source, name, None)) for name in ("gamma", "beta", "gate")}
    names |= {"partial_amax": WHOLE_DIM, "index": by_token}
    return jax.tree.map_with_path(
        lambda path, _: names.get(path[-1].name, f"{read} {WIDTH}"), source
    )


def of_tensor(
    tensor: ScaledTensor | None, free: Sequence[str], contracted: Sequence[str]
) -> PyTree[str]:
    if tensor is None:
        return None
    blocks, scales = rule_of(tensor).blocks, []
    if blocks:
        scales = [*free, *([WHOLE_DIM] * len(contracted) if blocks.length == WHOLE else contracted)]
    names: dict[str, PyTree[str]] = {
        "data": " ".join([*free, *contracted]),
        "scale_inv": " ".join(scales),
    }
    return dataclasses.replace(tensor, **names, global_scale_inv="")  # type: ignore[arg-type]


def units_of(
    tensor: ScaledTensor | None, free: Sequence[str], contracted: Sequence[str]
) -> dict[str, int]:
    """The runs of elements that share a scale."""
    if tensor is None or not (blocks := rule_of(tensor).blocks) or blocks.length == WHOLE:
        return {}
    return dict.fromkeys([*contracted[-1:], *(free[-1:] if blocks.square else ())], blocks.length)
