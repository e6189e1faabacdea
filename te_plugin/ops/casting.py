"""The cast: one pass over a source gives both layouts, the amax and the column sums."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from te_plugin.casts import WHOLE, Cast
from te_plugin.numerics import blocks, rounding, scaling
from te_plugin.numerics.quantized import Given, Givens, Quantized, Wanted, Wishes, layout_of
from te_plugin.numerics.sources import Normalized, Source
from te_plugin.ops import dimensions
from te_plugin.ops.dimensions import WIDTH, tokens_of
from te_plugin.ops.dispatch import Device, op
from te_plugin.sharding.meshes import Axes
from te_plugin.sharding.shards import max_magnitude
from te_plugin.sharding.wrapper import Caller, Layout

# For each of a source's values, the amax of each layout.
Amaxes = tuple[tuple[Any, Any], ...]


class Across(NamedTuple):
    """The mesh axes that split a source: all, and those known to split its rows or width."""

    every: Axes = ()
    rows: Axes = ()
    width: Axes = ()

    def pooled(self, amaxes: Amaxes, rule: Cast) -> Amaxes:
        if not rule.blocks or rule.blocks.length != WHOLE:
            return max_magnitude(amaxes, self.every)
        rowwise, columnwise = zip(*amaxes, strict=True)
        layouts = max_magnitude(rowwise, self.width), max_magnitude(columnwise, self.rows)
        return tuple(zip(*layouts, strict=True))


_NOWHERE = Across()


def _across(device: Device, source: Source) -> Across:
    rows, width = device.axes(tokens_of(source.x)), device.axes([WIDTH])
    return Across(rows + width, rows, width)


def _matrices(source: Source) -> list[jax.Array]:
    return [x.reshape(math.prod(x.shape[:-1]), x.shape[-1]) for x in source.values()]


def _amax_names(amaxes: Sequence[Any], source: Source, rule: Cast) -> Any:
    if rule.blocks and rule.blocks.length == WHOLE:
        return " ".join(tokens_of(source.x)), WIDTH
    return dimensions.replicated(tuple(amaxes))


def _operands(source: Source, givens: Givens, rule: Cast) -> dict[str, Any]:
    names = tuple(Given("", "", _amax_names(given.amaxes, source, rule)) for given in givens)
    return {"input": dimensions.of_source(source), "stored": names}


def _measure_layout(out: Amaxes, source: Source, givens: Givens, *, rule: Cast, **_: Any) -> Layout:
    results = tuple(_amax_names(amaxes, source, rule) for amaxes in out)
    units = {tokens_of(source.x)[-1]: rule.block_length} if rule.hadamard else {}
    return Layout(_operands(source, givens, rule), results, False, units, dimensions.STRADDLING)


def _measure_local(device: Device, source: Source, givens: Givens, **options: Any) -> Amaxes:
    amaxes = device.run("amax", source, givens, **options)
    # A norm's own amax has been pooled already.
    known = isinstance(source, Normalized) and source.partial_amax is not None
    return amaxes if known else _across(device, source).pooled(amaxes, options["rule"])


@op("amax", _measure_layout, _measure_local)
def _measure(source: Source, givens: Givens, *, rule: Cast, wanted: Wishes) -> Amaxes:
    """What a cast would measure. Where it has a stored scale, a kernel may give zeros."""
    del givens
    if not rule.blocks:
        return tuple((scaling.amax(x), None) for x in source.values())
    shapes = (source.x.shape[:-1], source.x.shape[-1:]) if rule.blocks.length == WHOLE else ((), ())

    def one(x: jax.Array, want: Wanted) -> Any:
        return tuple(
            blocks.measure(x, rule, bool(i)).reshape(shapes[i]) if want[i] else None for i in (0, 1)
        )

    return tuple(map(one, _matrices(source), wanted))


def _cast_layout(
    out: Sequence[Quantized], source: Source, givens: Givens, *, rule: Cast, **_: Any
) -> Layout:
    tokens, results = tokens_of(source.x), []
    units: dict[str, int] = {}
    for done in out:
        layouts = (done.rowwise, tokens, [WIDTH]), (done.columnwise, [WIDTH], tokens)
        results.append(Quantized(*(dimensions.of_tensor(*each) for each in layouts), "", WIDTH))  # type: ignore[call-arg]
        for each in layouts:
            units |= dimensions.units_of(*each)
    operands = _operands(source, givens, rule)
    return Layout(operands, tuple(results), False, units, dimensions.STRADDLING)


def _with_amaxes(givens: Givens, amaxes: Amaxes) -> Givens:
    return tuple(given._replace(amaxes=pair) for given, pair in zip(givens, amaxes, strict=True))


def _apart(givens: Givens, axes: Axes) -> Givens:
    """Gives each shard its own random bits."""
    if not axes or givens[0].key is None:
        return givens
    return tuple(g._replace(key=rounding.fold(g.key, lax.axis_index(axes))) for g in givens)


def _cast_local(
    device: Device, source: Source, givens: Givens, **options: Any
) -> tuple[Quantized, ...]:
    across = _across(device, source)
    if across.every and not options["rule"].blocks:
        givens = _with_amaxes(givens, _measure_local(device, source, givens, **options))
    return tuple(
        done._replace(
            amax=max_magnitude(done.amax, across.every),
            column_sum=device.sum(done.column_sum, tokens_of(source.x)),
        )
        for done in device.run("cast", source, _apart(givens, across.every), **options)
    )


@op("cast", _cast_layout, _cast_local)
def _encode(source: Source, givens: Givens, *, rule: Cast, wanted: Wishes) -> tuple[Quantized, ...]:
    def by_blocks(x: jax.Array, given: Given, columnwise: bool) -> tuple[Any, ...]:
        amax = given.amaxes[columnwise]
        return *blocks.encode(x, rule, columnwise, amax, given.key), amax

    def one(x: jax.Array, given: Given, want: Wanted) -> Quantized:
        amax = None
        if rule.blocks:
            parts = [by_blocks(x, given, bool(i)) if want[i] else () for i in (0, 1)]
        else:
            amax, measured = scaling.amax(x), given.amaxes[0]
            scale = scaling.current_scale(
                amax if measured is None else scaling.amax(measured), rule
            )
            if given.scale is not None:
                scale = jnp.where(given.scale == 0, scale, given.scale)
            data, scale_inv = scaling.encode(x, scale, rule.dtype), scaling.divide(1.0, scale)
            parts = [(data, scale_inv), (data.T, scale_inv)]
        return Quantized(
            layout_of(source, rule, False, *parts[0]) if want.rowwise else None,
            layout_of(source, rule, True, *parts[1]) if want.columnwise else None,
            None if given.scale is None else amax,
            jnp.sum(x, 0, jnp.float32) if want.column_sum else None,
        )

    return tuple(map(one, _matrices(source), givens, wanted))


def cast(
    backend: str,
    source: Source,
    givens: Givens,
    *,
    rule: Cast,
    wanted: Wishes,
    across: Across = _NOWHERE,
    caller: Caller | None = None,
) -> tuple[Quantized, ...]:
    """Casts each of the source's values. `across` has the axes of an enclosing shard_map."""
    options = {"rule": rule, "wanted": wanted, "caller": caller}
    if rule.measured_first or (across.every and not rule.blocks):
        amaxes = _measure(backend, source, givens, **options)
        givens = _with_amaxes(givens, across.pooled(amaxes, rule))
    return _encode(backend, source, _apart(givens, across.every), **options)


def ends_with_a_block(tokens: Sequence[int], rules: Sequence[Cast]) -> bool:
    """Whether a source with these token axes can be cast as it is. If not, flatten them."""
    length = math.lcm(*(rule.block_length for rule in rules))
    return length == 1 or len(tokens) == 1 or (len(tokens) > 1 and tokens[-1] % length == 0)
