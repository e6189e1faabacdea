"""Runs a model stock and swapped, and judges the difference.

How far may a right result be from stock's? That depends on the format and on the model. So the
stock program runs a second time, with each parameter moved by the rounding error of the format. A
swapped result may be off by about as much as that moves it. Three things are judged:

- the whole array, which catches a wrong formula;
- its worst row or column, which catches a lost token, word or tile;
- its size along stock's, which catches a wrong factor, since rounding does not change that.
"""

import contextlib
import dataclasses
import functools
import math
import time
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import te_plugin as te
from te_plugin.errors import FallbackWarning
from te_plugin.runtime.probes import posing_as

from whole_models import models
from whole_models.workers import Outcome

# Autotuning and Triton are most of the time that XLA takes.
QUICK = {
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
    "xla_disable_hlo_passes": "triton-softmax-rewriter",
}
MEASURES = ("whole", "worst line", "size")
# How many times the effect of rounding each may be.
WHOLE, WORST, FACTOR = 1.25, 2.0, 0.75


class Check(NamedTuple):
    array: str
    measure: str
    gap: float
    limit: float

    @property
    def used(self):
        return self.gap / self.limit if math.isfinite(self.gap) else math.inf

    def __str__(self):
        return (
            f"{self.array} is off by {self.gap:.3g} ({self.measure}); the limit is {self.limit:.3g}"
        )


def _ulp(spec):
    """A GPU multiplies float32 with the mantissa of float16."""
    return float(jnp.finfo("float16" if spec.dtype == "float32" else spec.dtype).eps)


class Noise(NamedTuple):
    """The relative error of one projection, forward and backward, and of a rounded constant."""

    random: float
    constant: float


def noise_of(spec, quantized, quantized_head):
    name = "Float8CurrentScaling" if spec.recipe == "auto" else spec.recipe
    casts = getattr(te.recipe, name)().casts if quantized or quantized_head else ()
    # A layer rounds to its dtype about a dozen times.
    ulps = [_ulp(spec)] * 12 + [float(jnp.finfo(cast.dtype).eps) for cast in casts]
    # Before training, every label's logit has the same gradient, one over the tokens. Rounding
    # that to nearest errs the same way everywhere, and so changes the size of every gradient.
    constant = _ulp(spec) + (ulps[-1] / 2 if quantized_head and casts.grad.seed is None else 0)
    # The root mean square of a rounding error, relative to the value, is this much of an ulp at 1.
    return Noise(0.21 * math.hypot(*ulps), constant)


def _moved(params, noise):
    rng = np.random.default_rng(0)

    def move(x):
        factors = np.where(rng.integers(0, 2, x.shape, bool), *np.float32([1 + noise, 1 - noise]))
        return (x * factors).astype(x.dtype, copy=False)

    return jax.tree.map(move, params)


def _squares(x):
    """The sums of squares of each row, and of each column of each matrix."""
    return np.einsum("mrc,mrc->mr", x, x), np.einsum("mrc,mrc->mc", x, x)


def gaps(stock, *others):
    """For each of the others: its relative error, that of its worst line, and its factor's."""

    def as_matrices(x):
        return np.asarray(x, np.float32).reshape(-1, *(1, 1, *x.shape)[-2:])

    stock = as_matrices(stock)
    lines, found = _squares(stock), []
    total = lines[0].sum(dtype=np.float64)
    for other in others:
        error = as_matrices(other) - stock
        errors = _squares(error)
        # A small line is judged by the usual size, as one scale may serve them all.
        worst = max((e / (own + own.mean())).max() for e, own in zip(errors, lines, strict=True))
        along = np.einsum("mrc,mrc->mr", error, stock).sum(dtype=np.float64)
        found.append((math.sqrt(errors[0].sum() / total), math.sqrt(worst), abs(along / total)))
    return found


def checks(stock, moved, results, noise):
    """Each gap of each array, with its limit."""
    for (path, want), *others in zip(
        jax.tree.leaves_with_path(stock), *map(jax.tree.leaves, (moved, *results)), strict=True
    ):
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        assert np.isfinite(want).all() and np.any(want), f"stock's {name} tests nothing"
        (whole, worst, _), *found = gaps(want, *others)
        # Moving the weights hardly moves a loss. A gradient is rounded on its way back too.
        least, constant = (each / (8 if "loss" in name else 1) for each in noise)
        whole, worst = max(whole, least), max(worst, least)
        # Independent errors cancel in a sum, but shrink a result by their square.
        factor = whole * (1 / 4 + 4 / math.sqrt(want.size) + whole)
        limits = WHOLE * whole, WORST * worst, FACTOR * factor + constant
        for each in found:
            yield from map(functools.partial(Check, name), MEASURES, each, limits)


def _taken(report):
    kinds = {
        layer.kind if layer.recipe == "BF16" else f"quantized {layer.kind}"
        for layer in report.layers
        if layer.backend not in ("stock", "reference")
    }
    return tuple(sorted(kinds))


def _machine(quick):
    if jax.default_backend() == "cpu":
        return te.preview("h100")
    untimed = dataclasses.replace(te.capabilities(), xla_flags="--xla_gpu_autotune_level=0")
    return posing_as(untimed) if quick else contextlib.nullcontext()


def compare(spec):
    began, quick = time.perf_counter(), not spec.default_flags
    loss, on_host = functools.partial(models.loss, spec), models.parameters(spec)
    args = jax.device_put((on_host, models.batch_of(spec)))
    with _machine(quick), warnings.catch_warnings(action="ignore", category=FallbackWarning):
        step = jax.jit(models.step_of(spec, te.swap_function(loss, spec.config)))
        report, scales = te.explain(step, *args), te.init_scales(step, *args)
        ours = jax.jit(te.with_scales(step), compiler_options=QUICK if quick else None)
        # The second step replays the command buffers, and reads any scales that the first stored.
        first, scales = jax.device_get(ours(scales, *args))
        second, _ = jax.device_get(ours(scales, *args))
    results = [first, second] if scales else [second]
    share, taken = report.quantized_flops_share, _taken(report)
    stock = jax.jit(models.step_of(spec, loss), compiler_options=QUICK)
    noise = noise_of(spec, share > 0, "quantized cross_entropy" in taken)
    both = args[0], _moved(on_host, noise.random)
    want, moved = (jax.device_get(stock(params, args[1])) for params in both)
    found = sorted(checks(want, moved, results, noise), key=lambda check: -check.used)
    problems = [str(check) for check in found if check.used > 1]
    used = {m: max(check.used for check in found if check.measure == m) for m in MEASURES}
    if not taken or (spec.must_quantize and not share):
        problems.append(f"it proves nothing, as too little was taken:\n{report}")
    return Outcome(problems, used, found[0].array, taken, share, time.perf_counter() - began)
