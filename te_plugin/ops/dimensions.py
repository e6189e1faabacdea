"""Names the dimensions of sources and quantized tensors, for the sharding wrapper."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from te_plugin.casts import WHOLE
from te_plugin.numerics.scaled_tensor import ScaledTensor, rule_of
from te_plugin.numerics.sources import Source
from te_plugin.sharding.plans import WHOLE_DIM
from te_plugin.sharding.wrapper import Layout

WIDTH = "k"
STRADDLING = (
    "Scales are shared by {unit} elements there, and a block must not straddle two shards. Make "
    "each shard a multiple of {unit}, shard another dimension, or use a recipe without blocks."
)


def numbered(letter: str, count: int) -> list[str]:
    return [f"{letter}{i}" for i in range(count)]


def tokens_of(x: Any) -> list[str]:
    return numbered("t", x.ndim - 1)


def rows_of(x: Any) -> str:
    return " ".join([*tokens_of(x), WIDTH])


def replicated(tree: Any) -> Any:
    return jax.tree.map(lambda x: " ".join([WHOLE_DIM] * x.ndim), tree)


def on_every_device(results: Any, argument: Any, **_: Any) -> Layout:
    """The layout of an op that is not split."""
    return Layout({"input": replicated(argument)}, replicated(results))


def of_source(source: Source) -> Any:
    by_token = " ".join(tokens_of(source.x))
    names = dict.fromkeys(("mean", "rstd", "keep"), by_token)
    names |= {"gamma": WIDTH, "beta": WIDTH, "partial_amax": WHOLE_DIM}
    return jax.tree.map_with_path(lambda path, x: names.get(path[-1].name, rows_of(x)), source)


def of_tensor(tensor: ScaledTensor | None, free: Sequence[str], contracted: Sequence[str]) -> Any:
    if tensor is None:
        return None
    blocks, scales = rule_of(tensor).blocks, []
    if blocks:
        scales = [*free, *([WHOLE_DIM] * len(contracted) if blocks.length == WHOLE else contracted)]
    names: dict[str, Any] = {"data": " ".join([*free, *contracted]), "scale_inv": " ".join(scales)}
    return dataclasses.replace(tensor, **names, global_scale_inv="")  # type: ignore[arg-type]


def units_of(
    tensor: ScaledTensor | None, free: Sequence[str], contracted: Sequence[str]
) -> dict[str, int]:
    """The runs of elements that share a scale."""
    if tensor is None or not (blocks := rule_of(tensor).blocks) or blocks.length == WHOLE:
        return {}
    return dict.fromkeys([*contracted[-1:], *(free[-1:] if blocks.square else ())], blocks.length)
