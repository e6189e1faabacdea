"""The rotary kernel."""

import math
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from te_plugin.ops import ffi
from te_plugin.ops.rotary.reference import Gain, Heads, RotarySpec, Table
from te_plugin.runtime.probes import Capabilities
from te_plugin.runtime.registry import Call

_MAX_WIDTH = 256
# A thread holds this many columns.
_COLUMNS = 8
# Room for a row of partial sums from each block, of a few waves.
_PARTIAL_ROWS = 4096


def call_of(x: Heads, pairs: int, spec: RotarySpec) -> Call:
    """`x` is an array's type."""
    run = 2 * pairs if spec.interleaved else pairs
    ragged = run % _COLUMNS or spec.start % _COLUMNS
    return Call((x,), features=("ragged",) if ragged else ())  # type: ignore[arg-type]


def declines(call: Call, _: Capabilities) -> str | None:
    width = call.operands[0].shape[-1]
    if width % _COLUMNS or width > _MAX_WIDTH:
        return f"the rotary kernel takes heads in steps of 8 up to {_MAX_WIDTH}, not {width}"
    if "ragged" in call.features:
        return "the rotary kernel turns runs of columns that begin and end at multiples of 8"
    return None


def _grouped(rows: tuple[int, ...], own: tuple[int, ...]) -> tuple[int, int, int]:
    """Where the kernel's groups of dimensions begin, for tables that have the rows `own`.

    The groups are: examples that share the tables, tokens, heads, and tokens after the heads.
    """
    inner = len(rows)
    while inner and own[inner - 1] == rows[inner - 1]:
        inner -= 1
    heads = inner
    while heads and own[heads - 1] == 1:
        heads -= 1
    return next((dim for dim in range(heads) if own[dim] > 1), heads), heads, inner


def _run(
    arrays: Mapping[str, Heads | None],
    like: Heads,
    tables: tuple[Table, Table],
    gain: Gain | None,
    spec: RotarySpec,
    extra_results: ffi.Results,
) -> Mapping[str, Array]:
    rows, own, entries = like.shape[:-1], tables[0].shape[:-2], tables[0].shape[-2:]
    tokens, heads, inner = _grouped(rows, own)
    sizes = [math.prod(part) for part in (rows[:heads], rows[heads:inner], rows[inner:])]
    shape = (*sizes, like.shape[-1])
    filled = (*own[:tokens], *rows[tokens:heads], *own[heads:], *entries)
    cos, sin = (jnp.broadcast_to(t, filled).reshape(-1, sizes[2], *entries) for t in tables)
    operands = {name: None if x is None else x.reshape(shape) for name, x in arrays.items()}
    return ffi.call(
        "te_rotary",
        {**operands, "cos": cos, "sin": sin, "gain": gain},
        {"output": ffi.result(shape, like.dtype), **extra_results},
        start=np.int32(spec.start),
        interleaved=spec.interleaved,
        normalized=spec.epsilon is not None,
        epsilon=np.float32(spec.epsilon or 0),
    )


def forward(x: Heads, cos: Table, sin: Table, gain: Gain | None, *, spec: RotarySpec) -> Heads:
    return _run({"x": x}, x, (cos, sin), gain, spec, {})["output"].reshape(x.shape)


def backward(
    dy: Heads, x: Heads | None, cos: Table, sin: Table, gain: Gain | None, *, spec: RotarySpec
) -> tuple[Heads, Gain | None]:
    width = dy.shape[-1]
    sums = {
        "dgain": ffi.result((width,), jnp.float32, gain is not None),
        "partial_sums": ffi.result((_PARTIAL_ROWS, width), jnp.float32, gain is not None),
    }
    out = _run({"dy": dy, "x": x}, dy, (cos, sin), gain, spec, sums)
    return out["output"].reshape(dy.shape), out.get("dgain")
