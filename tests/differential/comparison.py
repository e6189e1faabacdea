"""Runs a random model stock and swapped, with quantization turned into the identity."""

import contextlib
import dataclasses
import random
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import P
from jax.sharding import AxisType

import te_plugin as te
from te_plugin.fused import head
from te_plugin.ops.attention import cudnn
from te_plugin.ops.fused_matmul import hopper as fused_gemm
from te_plugin.ops.grouped_matmul import hopper
from te_plugin.quant import scaling
from te_plugin.quant.formats import Cast, Casts, History
from te_plugin.recipe import FastAccumulation

from differential.builder import BATCH, DEVICES, TOKENS, WIDTH, Builder
from differential.models import model

TOLERANCE = 2e-4


class NothingToCompareError(Exception):
    """The gradient of a maximum is NaN in stock if XLA rounds two copies of its operand apart."""


@dataclasses.dataclass(frozen=True)
class Identity(te.recipe.Recipe):
    """Its casts keep float32. Its scale is 4, so that one which is lost or used twice shows."""

    delayed: bool = False
    fast: bool = False

    @property
    def fast_accumulation(self):
        return FastAccumulation(*[self.fast] * 3)

    @property
    def casts(self):
        return Casts(*[Cast("float32", history=History(2, 0, False) if self.delayed else None)] * 3)


@contextlib.contextmanager
def exact_h100():
    """A preview of an H100 whose casts, flash attention and own GEMMs take float32."""
    current_scale, encode = scaling.current_scale, scaling.encode

    def four(amax, rule):
        return jnp.full_like(amax, 4) if rule.dtype == "float32" else current_scale(amax, rule)

    def unrounded(x, scale, dtype):
        return jnp.float32(x) * scale if dtype == "float32" else encode(x, scale, dtype)

    with (
        mock.patch.multiple(scaling, current_scale=four, encode=unrounded),
        mock.patch.object(cudnn, "DTYPES", (*cudnn.DTYPES, jnp.float32)),
        mock.patch.object(hopper, "DTYPES", (*hopper.DTYPES, jnp.float32)),
        mock.patch.multiple(fused_gemm, DTYPES=(jnp.float32,), MULTIPLE=4),
        mock.patch.multiple(fused_gemm, FORMATS=("float32",), KERNEL_FORMATS=("float32",)),
        mock.patch.object(head, "gradient_cast", lambda rule: Cast(rule.dtype)),
        te.preview("h100"),
        warnings.catch_warnings(action="ignore", category=UserWarning),
    ):
        yield


class Case:
    """One seed's model, mesh and config."""

    def __init__(self, seed):
        rng = random.Random(f"case {seed}")
        self.seed, self.mesh = (
            seed,
            rng.choice(["none", "auto", "explicit", "shard_map", "shard_map"]),
        )
        # What a shard_map holds: the gradient, the swapped function, or only the stock one.
        self.inside = (
            rng.choice(["gradient", "swap", "model"]) if self.mesh == "shard_map" else None
        )
        self.check_vma, self.delayed = rng.random() < 0.8, rng.random() < 0.2
        self.in_bfloat16 = rng.random() < 0.25
        # A rule takes routers too.
        self.config = {"recipe": Identity(self.delayed, fast=seed % 3 > 0)}
        if rng.random() < 0.5:
            self.config["rules"] = [{"match": ".", "recipe": self.config["recipe"]}]
        self.strict = rng.random() < 0.25
        builder, batch = Builder(seed, self.mesh), BATCH // (DEVICES if self.inside else 1)
        jax.eval_shape(lambda x: model(builder, x), jnp.zeros((batch, TOKENS, WIDTH)))
        self.features = builder.features | {self.mesh, *["strict"] * self.strict}
        self.params, self.specs = builder.arrays()
        self.x, self.dy = np.float32(
            np.random.default_rng(seed).standard_normal((2, BATCH, TOKENS, WIDTH))
        )

    def __str__(self):
        where = (
            f"{self.mesh} ({self.inside} inside, check_vma={self.check_vma})"
            if self.inside
            else self.mesh
        )
        return f"seed {self.seed}, on {where}, with {', '.join(sorted(self.features))}"

    def step(self, swap, dtype=jnp.float32):
        """(params, x, dy) -> (y, the gradients), with `swap` applied to the model."""

        def by_shard(fn, part, in_specs, out_specs):
            options = {"in_specs": in_specs, "out_specs": out_specs, "check_vma": self.check_vma}
            return jax.shard_map(fn, **options) if self.inside == part else fn

        def stock(params, x):
            # The models mix dtypes freely, so only our own code is held to strict promotion.
            with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
                return model(Builder(self.seed, self.mesh, params, dtype), x)

        specs = self.specs, P("d")
        apply = by_shard(swap(by_shard(stock, "model", specs, P("d"))), "swap", specs, P("d"))

        def step(params, x, dy):
            y, pull_back = jax.vjp(apply, params, x)
            return y, pull_back(dy.astype(y.dtype))

        return by_shard(step, "gradient", (*specs, P("d")), (P("d"), specs))

    def swap(self, fn):
        return te.swap_function(fn, self.config)

    @contextlib.contextmanager
    def promotion(self):
        dtypes, ranks = ("strict", "raise") if self.strict else ("standard", "allow")
        with jax.numpy_dtype_promotion(dtypes), jax.numpy_rank_promotion(ranks):
            yield

    @contextlib.contextmanager
    def placed(self):
        """Sets the mesh, and gives the step's arguments."""
        args = self.params, self.x, self.dy
        if self.mesh == "none":
            yield args
            return
        kind = AxisType.Explicit if self.mesh == "explicit" else AxisType.Auto
        with jax.set_mesh(jax.make_mesh((DEVICES, DEVICES), ("d", "m"), (kind, kind))):
            yield jax.device_put(args, (self.specs, P("d"), P("d")))


def difference(case, layers=None):
    """How swapped differs from stock, or None. `layers` gains the report's entries."""
    with case.placed() as args, exact_h100(), case.promotion():
        stock, swapped = (jax.jit(case.step(swap)) for swap in (lambda fn: fn, case.swap))
        try:
            expected = stock(*args)
            if layers is not None:
                layers += te.explain(swapped, *args).layers
            if case.delayed:
                actual, _ = jax.jit(te.with_scales(swapped))(te.init_scales(swapped, *args), *args)
            else:
                actual = swapped(*args)
            steps = (case.step(swap, jnp.bfloat16) for swap in (lambda fn: fn, case.swap))
            narrow = [jax.make_jaxpr(step)(*args).out_avals for step in steps if case.in_bfloat16]
        except Exception as error:
            return f"it raised {error!r}"
        types = [jax.make_jaxpr(step)(*args).out_avals for step in (stock, swapped)]
    if types[0] != types[1] or narrow[:1] != narrow[1:]:
        return f"the types differ: {types}, and in bfloat16 {narrow}"
    floor = np.max([np.linalg.norm(x) for x in jax.tree.leaves(expected)])
    if not 0 < floor < np.inf:
        raise NothingToCompareError(f"{case}: stock's largest result has the norm {floor}")
    for (path, theirs), ours in zip(
        jax.tree.leaves_with_path(expected), jax.tree.leaves(actual), strict=True
    ):
        # A gradient that is zero in exact arithmetic holds only rounding errors.
        size = np.linalg.norm(theirs) + 0.01 * floor
        if not (gap := np.linalg.norm(np.asarray(ours) - np.asarray(theirs)) / size) <= TOLERANCE:
            return f"{jax.tree_util.keystr(path)} is off by {gap:.2g}"
    return None
