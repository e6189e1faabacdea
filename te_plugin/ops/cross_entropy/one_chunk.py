"""From a chunk's products to their statistics, and from the cotangents of those back.

What the kernels do not compute runs in plain JAX, and JAX differentiates that.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32, PyTree

from te_plugin.ops.cross_entropy import reference
from te_plugin.ops.cross_entropy.reference import Products
from te_plugin.ops.cross_entropy.types import (
    PICKS_THE_PEAK,
    SUM_UNIT,
    ChunkInputs,
    Cotangents,
    Extras,
    HeadSpec,
    Labels,
    PartialStatistics,
    PerToken,
    Statistics,
    shift_of,
)
from te_plugin.ops.dispatch import Device
from te_plugin.quant.scaling import finite_amax, from_bits, to_bits
from te_plugin.quant.sources import FLOATS, LogitsGradient, Plain, Squash
from te_plugin.runtime.markers import with_gradient_of

WORDS = "v"


def _pooled(device: Device, own: PartialStatistics, first_word: Array | int) -> PartialStatistics:
    if not (axes := device.axes([WORDS])):
        return own
    peaks, places = lax.all_gather((own.peak, own.argmax + first_word), axes)
    peak = peaks.max(0)
    total = own.total * jnp.exp(shift_of(own.peak) - shift_of(peak))
    total, picked, summed = lax.psum((total, own.picked, own.sum), axes)
    argmax = jnp.take_along_axis(places, peaks.argmax(0)[None], 0)[0]
    return PartialStatistics(peak, total, picked, summed, argmax)


def largest_gradient(cotangents: Cotangents, spec: HeadSpec) -> Float32[Array, ""]:
    """An element of the gradient is linear in its probability, and so largest at 0 or 1."""
    everywhere = cotangents.mean / spec.words
    ends = jnp.stack([everywhere, everywhere + cotangents.logsumexp])
    return finite_amax(jnp.concatenate([ends, ends + cotangents.picked[None]]))


def _logits_gradient(
    products: Products,
    labels: Labels,
    words: Int32[Array, ""],
    cotangents: Cotangents,
    shift: PerToken,
    total: PerToken,
    spec: HeadSpec,
    unit: Float32[Array, ""] | float,
) -> LogitsGradient:
    """A word's probability is exp(logit - shift) / total.

    The bound is `unit` times a power of two, so rounding does not depend on how tokens are grouped.
    """
    # A slope of zero must not meet an infinite log-sum-exp.
    rise = jnp.where(cotangents.slope == 0, 0, cotangents.slope * (shift + jnp.log(total)))
    cotangents = cotangents._replace(logsumexp=cotangents.logsumexp + rise)
    ratio = jnp.where((largest := largest_gradient(cotangents, spec)) == unit, 1.0, largest / unit)
    power_above = from_bits((to_bits(ratio) + 0x007FFFFF) & 0x7F800000)
    bound = unit * spec.squash.steepest * power_above
    softmax, at_label, mean = (each * spec.squash.steepest for each in cotangents[:3])
    terms = jnp.stack([shift, softmax / total, at_label, mean / spec.words], -1)
    return LogitsGradient(products, terms, labels, words, bound, spec.squash)


@dataclasses.dataclass(frozen=True)
class OneChunk:
    """This device has `words` of the vocabulary, from `first_word` on. `measure` is the kernel."""

    spec: HeadSpec
    labels: Labels
    words: Int32[Array, ""]
    first_word: Array | int = 0
    device: Device = Device()
    measure: Callable[..., PartialStatistics] = reference.statistics

    def _measured(
        self, measure: Callable[..., PartialStatistics], values: Array, squash: Squash
    ) -> PartialStatistics:
        fixed, labels = lax.stop_gradient(values), self.labels - self.first_word
        own = measure(fixed, labels, self.words, squash=squash)
        return _pooled(self.device, own, self.first_word)

    def _summed(self, values: Array, counted: Bool[Array, "..."] | bool = True) -> PerToken:
        """Over all words. Unlike a psum's, a gather's transpose does not depend on `check_vma`."""
        real = jnp.arange(values.shape[1])[None] < self.words
        own, axes = jnp.where(real & counted, values, 0).sum(1), self.device.axes([WORDS])
        return lax.all_gather(own, axes).sum(0) if axes else own

    def _statistic(self, field: str, values: Array, found: PartialStatistics) -> Array:
        """Its value is the one that was found. Its gradient is that of a weighted sum."""
        word = jnp.arange(values.shape[1], dtype=jnp.int32)[None] + self.first_word
        match field:
            case "logsumexp":
                shift = shift_of(found.peak)
                value = shift + jnp.log(found.total)
                softmax = jnp.exp(lax.stop_gradient(values) - shift[:, None]) / found.total[:, None]
                real = word - self.first_word < self.words
                linear = self._summed(values * jnp.where(real, softmax, 0))
            case "picked":
                value, linear = found.picked, self._summed(values, word == self.labels[:, None])
            case "sum":
                value, linear = found.sum / SUM_UNIT, self._summed(values)
            case "mean":
                value = found.sum / (SUM_UNIT * self.spec.words)
                linear = self._summed(values) / self.spec.words
            case "peak":
                # The kernel's peak may differ from XLA's values in its last bit.
                ties = (values == found.peak[:, None]) | (word == found.argmax[:, None])
                count = self._summed(jnp.ones_like(values), ties)
                value, linear = found.peak, self._summed(values, ties) / count
            case _:
                return found.argmax
        return with_gradient_of(linear, value)

    def _reductions(self, given: ChunkInputs, found: PartialStatistics) -> tuple[Array, ...]:
        """Each may read the kernel's statistics, and the reductions before it."""
        assert given.logits is not None
        own = (self._statistic(field, given.logits, found) for field in Statistics._fields[:4])
        logsumexp, picked, mean, peak = own
        known = Statistics(logsumexp, picked, mean, peak, found.argmax)
        for field, function in self.spec.reductions:
            values = function(given._replace(statistics=known))
            measured = self._measured(reference.statistics, values, Squash())
            more = self._statistic(field, values, measured)
            known = known._replace(reductions=(*known.reductions, more))
        return known.reductions

    def _forward(
        self, products: Products, extras: Extras[Array], live: Bool[Array, "..."] | bool = True
    ) -> tuple[Array, Products, PartialStatistics, tuple[Array, ...]]:
        """What the kernels read, in float32 and as they read it, and what is found of that."""
        spec, real = self.spec, jnp.arange(products.shape[1])[None] < self.words

        def multiplied(token: int, word: int, precision: PyTree, dtype: PyTree) -> Array:
            sides = extras.by_token[token], extras.by_word[word]
            return lax.dot_general(*sides, (((1,), (0,)), ((), ())), precision, dtype)

        # The parts of a gradient nearly cancel, so they are added before they are rounded.
        wide = products, extras.whole, tuple(multiplied(*each) for each in spec.matmuls)
        exact, whole, matmuls = jax.tree.map(_widened, wide)
        given = ChunkInputs(exact, extras._replace(whole=whole), matmuls, real)
        exact, read = (spec.adjust(given),) * 2 if spec.adjust else (exact, products)
        found = self._measured(self.measure, read, spec.squash)
        if not spec.reductions:
            return exact, read, found, ()
        given = given._replace(live=real & live, logits=spec.squash.logits(exact))
        return exact, read, found, self._reductions(given, found)

    def _statistics(self, found: PartialStatistics, reductions: tuple[Array, ...]) -> Statistics:
        logsumexp = shift_of(found.peak) + jnp.log(found.total)
        picked = jnp.where(self.labels == PICKS_THE_PEAK, found.peak, found.picked)
        mean = found.sum / (SUM_UNIT * self.spec.words)
        return Statistics(logsumexp, picked, mean, found.peak, found.argmax, reductions)

    def statistics(self, products: Products, extras: Extras[Array]) -> Statistics:
        return self._statistics(*self._forward(products, extras)[2:])

    def with_gradients(
        self,
        products: Products,
        extras: Extras[Array],
        cotangents: Cotangents,
        unit: Float32[Array, ""] | float = 1.0,
    ) -> tuple[Statistics, LogitsGradient | Plain, Extras[Array]]:
        """With those of the products and the extras. Each device has its words' share of them."""
        seeds = {i: ct for i, ct in enumerate(cotangents.reductions) if ct is not None}
        # A token that the loss has sliced away must not meet an infinite slope.
        live = jnp.stack([*seeds.values()], 1).any(1, keepdims=True) if seeds else False

        def forward(products: Products, extras: Extras[Array]) -> tuple[PyTree, PyTree]:
            exact, read, found, reductions = self._forward(products, extras, live)
            return (exact, {i: reductions[i] for i in seeds}), (read, found, reductions)

        if in_jax := self.spec.adjust or seeds:
            _, pull_back, (read, found, reductions) = jax.vjp(
                forward, products, extras, has_aux=True
            )
        else:
            _, (read, found, reductions) = forward(products, extras)
        labels = jnp.where(self.labels == PICKS_THE_PEAK, found.argmax, self.labels)
        given = read, labels - self.first_word, self.words, cotangents, shift_of(found.peak)
        source = _logits_gradient(*given, found.total, self.spec, unit)
        statistics = self._statistics(found, reductions)
        if not in_jax:
            return statistics, source, jax.tree.map(jnp.zeros_like, extras)
        # Every device has a copy of each reduction, and only one of those may count.
        seeds = {i: jnp.where(self.first_word == 0, ct, 0) for i, ct in seeds.items()}
        by_products, by_extras = pull_back((source.values()[0], seeds))
        return statistics, Plain(by_products), by_extras


def _widened(x: Array) -> Array:
    return x.astype(jnp.float32) if x.dtype in FLOATS else x
