"""One sweep over the tokens: each chunk's logits, their statistics and, if asked, the gradients.

The whole sweep is one op, so each device cuts its own tokens into chunks. Devices that share the
vocabulary exchange a few numbers for each token, and the input's gradient.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, Int32, PyTree

from te_plugin.ops import ffi
from te_plugin.ops.cast.types import CastRequest
from te_plugin.ops.cross_entropy import cuda, reference
from te_plugin.ops.cross_entropy.adjusting import adjusted
from te_plugin.ops.cross_entropy.chunks import Chunk, chunk_size, flattened, over_chunks
from te_plugin.ops.cross_entropy.gemms import (
    CastGradient,
    Factor,
    Key,
    Layouts,
    PlainGemms,
    ScaledGemms,
)
from te_plugin.ops.cross_entropy.reference import Products
from te_plugin.ops.cross_entropy.types import (
    PICKS_THE_PEAK,
    SUM_UNIT,
    ChunkInputs,
    Cotangents,
    Extras,
    HeadArrays,
    HeadSpec,
    Labels,
    PartialStatistics,
    PerToken,
    Statistics,
    shift_of,
)
from te_plugin.ops.dimensions import STRADDLING, numbered
from te_plugin.ops.dispatch import Device, Op
from te_plugin.ops.matmul.op import materialized, side_names
from te_plugin.quant import rounding
from te_plugin.quant.scaled_tensor import Operand, sizes_of
from te_plugin.quant.scaling import finite_amax, from_bits, to_bits
from te_plugin.quant.sources import LogitsGradient, Squash
from te_plugin.sharding.plans import GATHERED_DIM, WHOLE_DIM
from te_plugin.sharding.wrapper import DimNames

_WORDS = "v"


class Swept(NamedTuple):
    """A gradient that was not asked for is None. Those that sum over tokens are float32."""

    statistics: Statistics
    grads: HeadArrays[Array | None]


def _dim_names(
    swept: Swept,
    x: Layouts,
    kernel: Layouts,
    bias: Array | None,
    extras: Extras[Array],
    labels: Labels,
    cotangents: Cotangents | None,
    key: Key,
    *,
    spec: HeadSpec,
    needs: HeadArrays[bool],
) -> DimNames:
    tokens, width, units = numbered("t", labels.ndim), [GATHERED_DIM], dict[str, int]()
    per_token, rows = " ".join(tokens), " ".join(tokens + width)
    matrix = " ".join([_WORDS, *width][:: 1 if spec.transposed else -1])

    def names(layouts: Layouts, own: list[str], plain: str) -> Layouts:
        def one(operand: Factor | None, free: list[str], contracted: list[str]) -> PyTree:
            if not isinstance(operand, Operand):
                return plain
            found, own_units = side_names(operand, free, contracted)
            units.update(own_units)
            return found

        return Layouts(one(layouts.forward, own, width), one(layouts.backward, width, own))

    extra_names = Extras(
        (" ".join([*tokens, WHOLE_DIM]),) * len(extras.by_token),
        (f"{WHOLE_DIM} {_WORDS}",) * len(extras.by_word),
    )
    operands = {
        "input": names(x, tokens, rows),
        "kernel": names(kernel, [_WORDS], matrix),
        "bias": _WORDS,
        "extras": extra_names,
        "labels": per_token,
        "cotangents": jax.tree.map(lambda _: per_token, cotangents),
        "key": "",
    }
    statistics = jax.tree.map(lambda _: per_token, swept.statistics)
    grads: PyTree = HeadArrays(rows, matrix, _WORDS, extra_names)
    results = Swept(statistics, grads)
    return DimNames(operands, results, True, units, STRADDLING)


def _pooled(device: Device, own: PartialStatistics, first_word: Array | int) -> PartialStatistics:
    if not (axes := device.axes([_WORDS])):
        return own
    peaks, places = lax.all_gather((own.peak, own.argmax + first_word), axes)
    peak = peaks.max(0)
    total = own.total * jnp.exp(shift_of(own.peak) - shift_of(peak))
    total, picked, summed = lax.psum((total, own.picked, own.sum), axes)
    argmax = jnp.take_along_axis(places, peaks.argmax(0)[None], 0)[0]
    return PartialStatistics(peak, total, picked, summed, argmax)


def _largest(cotangents: Cotangents, spec: HeadSpec) -> Float32[Array, ""]:
    """An element of the gradient is linear in its probability, and so largest at 0 or 1."""
    everywhere = cotangents.mean / spec.words
    ends = jnp.stack([everywhere, everywhere + cotangents.logsumexp])
    return finite_amax(jnp.concatenate([ends, ends + cotangents.picked[None]]))


def logits_gradient(
    products: Products,
    labels: Labels,
    words: Int32[Array, ""],
    cotangents: Cotangents,
    shift: PerToken,
    total: PerToken,
    spec: HeadSpec,
    unit: Float32[Array, ""] | float = 1.0,
) -> LogitsGradient:
    """A word's probability is exp(logit - shift) / total.

    The bound is `unit` times a power of two, so rounding does not depend on how tokens are grouped.
    """
    # A slope of zero must not meet an infinite log-sum-exp.
    rise = jnp.where(cotangents.slope == 0, 0, cotangents.slope * (shift + jnp.log(total)))
    cotangents = cotangents._replace(logsumexp=cotangents.logsumexp + rise)
    ratio = jnp.where((largest := _largest(cotangents, spec)) == unit, 1.0, largest / unit)
    power_above = from_bits((to_bits(ratio) + 0x007FFFFF) & 0x7F800000)
    bound = unit * spec.squash.steepest * power_above
    softmax, at_label, mean = (each * spec.squash.steepest for each in cotangents[:3])
    terms = jnp.stack([shift, softmax / total, at_label, mean / spec.words], -1)
    return LogitsGradient(products, terms, labels, words, bound, spec.squash)


def _added(sums: PyTree, more: PyTree) -> PyTree:
    more = jax.tree.map(lambda x: x.astype(jnp.float32), more)
    return more if sums is None else jax.tree.map(jnp.add, sums, more)


def _logged(
    device: Device, spec: HeadSpec, given: ChunkInputs, picks: Labels, first_word: Array | int
) -> Statistics:
    """With those that the spec asks for. Each may read the ones before it."""
    statistics = given.statistics
    assert statistics
    for field, function in spec.logged:
        values = function(given._replace(statistics=statistics))
        own = reference.statistics(values, picks - first_word, given.words, squash=Squash())
        found = getattr(_pooled(device, own, first_word), field)
        found = found / SUM_UNIT if field == "sum" else found
        statistics = statistics._replace(logged=(*statistics.logged, found))
    return statistics


def _local(
    device: Device,
    x: Layouts,
    kernel: Layouts,
    bias: Float32[Array, " words"] | None,
    extras: Extras[Array],
    labels: Labels,
    cotangents: Cotangents | None,
    key: Key,
    *,
    spec: HeadSpec,
    needs: HeadArrays[bool],
) -> Swept:
    shape, tokens = labels.shape, numbered("t", labels.ndim)
    gemms: PyTree = ScaledGemms(spec, device.backend) if spec.grad_cast else PlainGemms(spec)

    def matrix(operand: Factor | None) -> PyTree:
        if isinstance(operand, Operand):
            return flattened(materialized(device, operand))
        return None if operand is None else ffi.as_matrix(operand, operand.ndim - 1)

    x, kernel = Layouts(*map(matrix, x)), Layouts(*map(matrix, kernel))
    if isinstance(kernel.forward, Operand):
        columns, width = sizes_of(kernel.forward)
    else:
        columns, width = kernel.forward.shape[:: 1 if spec.transposed else -1]
    first_word = device.index([_WORDS]) * columns
    words = jnp.clip(jnp.int32(spec.words - first_word), 0, columns)
    labels, cotangents = jax.tree.map(jnp.ravel, (labels, cotangents))
    by_token = tuple(each.reshape(labels.size, each.shape[-1]) for each in extras.by_token)
    nothing = jax.tree.map(lambda _: None, extras)
    # With this in the scale, the -1 at a label that the model does not expect is cast exactly.
    unit = 1.0 if cotangents is None else device.max(_largest(cotangents, spec), tokens)
    unit = jnp.where(unit > 0, unit, 1.0)

    def each(chunk: Chunk, sums: PyTree) -> PyTree:
        rows, picks, own_extras = chunk.of((x, labels, by_token))
        products = gemms.fprop(rows.forward, kernel.forward, bias)
        inputs = ChunkInputs(products, Extras(own_extras, extras.by_word), words)
        read, pull_back = adjusted(spec, *inputs[:3])
        own = SWEEP.alone(device.backend)(read, picks - first_word, words, squash=spec.squash)
        found = _pooled(device, own, first_word)
        shift = shift_of(found.peak)
        logsumexp = shift + jnp.log(found.total)
        picked = jnp.where(picks == PICKS_THE_PEAK, found.peak, found.picked)
        mean = found.sum / (SUM_UNIT * spec.words)
        statistics = Statistics(logsumexp, picked, mean, found.peak, found.argmax)
        if spec.logged:
            inputs = inputs._replace(logits=spec.squash.logits(read), statistics=statistics)
            statistics = _logged(device, spec, inputs, picks, first_word)
        if cotangents is None:
            return (None, (None, nothing.by_word)), (statistics, None, nothing.by_token)

        own_labels = jnp.where(picks == PICKS_THE_PEAK, found.argmax, picks) - first_word
        given = read, own_labels, words, chunk.of(cotangents), shift, found.total
        source, dextras = pull_back(logits_gradient(*given, spec, unit))
        dextras = jax.tree.map(lambda need, grad: grad if need else None, needs.extras, dextras)
        place = chunk.start, device.index([*tokens, _WORDS])
        own_key = None if key is None else rounding.fold(key, *place)
        want = CastRequest(*needs[:3])
        dy = gemms.cast(source, want, own_key) if any(want) else CastGradient(None, None, None)
        dkernel, by_word = sums or (None, None)
        if needs.kernel:
            sides = dy.by_tokens, rows.backward
            dkernel = gemms.wgrad(*sides[:: 1 if spec.transposed else -1], dkernel)
        dx = gemms.dgrad(dy.by_words, kernel.backward) if needs.x else None
        by_word = _added(by_word, (dy.column_sum, dextras.by_word))
        return (dkernel, by_word), (statistics, dx, dextras.by_token)

    size = chunk_size(labels.size, width, columns)
    (dkernel, by_word), per_token = over_chunks(each, labels.size, size)
    statistics, *rows = jax.tree.map(lambda y: y.reshape(*shape, *y.shape[1:]), per_token)
    if dkernel is not None and device.axes(tokens):
        # Shards add theirs in the dtype that stock sends.
        dkernel = device.sum(dkernel.astype(spec.dtype), tokens).astype(jnp.float32)
    (dx, dtokens), (dbias, dwords) = device.sum(rows, [_WORDS]), device.sum(by_word, tokens)
    return Swept(statistics, HeadArrays(dx, dkernel, dbias, Extras(dtokens, dwords)))


# Its implementations are those of one chunk's statistics. The GEMMs and casts have their own.
SWEEP: Op[..., PyTree] = Op(
    "cross_entropy",
    [ffi.kernel("te_logit_statistics", cuda.statistics)],
    reference.statistics,
    _dim_names,
    _local,
    loops=True,
)
