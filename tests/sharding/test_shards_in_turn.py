"""Whole layers whose every op is cut in two, with vmap in the mesh's place, so one GPU can run it.

An op must be right under any split. So in each turn, each is cut along another of its dimensions.
"""

import contextlib
import functools
import itertools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from adapted_layers import adapter, plain

import te_plugin as te
from te_plugin.fused.per_device import experts as mixtures
from te_plugin.fused.per_device.dense_plan import DensePlanner
from te_plugin.fused.per_device.expert_plan import ExpertPlanner
from te_plugin.ops import dispatch
from te_plugin.ops.cast import op as casting
from te_plugin.passes import policy
from te_plugin.runtime.contexts import on_one_device
from te_plugin.runtime.probes import posing_as
from te_plugin.sharding import meshes, plans, wrapper
from te_plugin.sharding.shards import Shards

from helpers import CURRENT, PER_TOKEN, assert_close, cuda_calls, each_slow, normal, pulled_back
from machines import H100

BF16 = jnp.bfloat16
# As in `te-plugin doctor --check`: one rounding that flips changes all that is cast after it.
ROUNDED, IN_A_ROW = 0.02, 0.1


# The labels that XLA has split, in each turn of an op with a planner. The last of a dense chain is
# sequence parallelism, and the first of a mixture sends rows to their experts.
OFFERS = {
    DensePlanner: ["t0@.*", "(h|n.)@.*", "k@.*|h@.*", "t0@[xy]|h@.*|k@(in|w)"],
    ExpertPlanner: ["t@.*|g@.*", "t@.*", "h@.*"],
}


def planned(signature, turn, met):
    offers = OFFERS[type(signature.planner)]
    met.append(len(offers))

    def placed(leaves):
        pattern = offers[turn % len(offers)]
        return [
            tuple(("i",) * bool(re.fullmatch(pattern, x)) for x in leaf.labels) for leaf in leaves
        ]

    return plans.plan(signature, {"i": 2}, placed(signature.operands), placed(signature.results))


def by_name(signature, turn, met):
    names = sorted(name for name in signature.splittable if signature.pieces(name) % 2 == 0)
    if not names:
        return plans.ShardingPlan(Shards(), None)
    # Terms are cut together, unless it is the turn of a later one.
    first = [term[0] for term in signature.terms]
    name = names[turn % len(names)]
    met.append(len(names))
    split = dict.fromkeys(first if name in first[:1] else [name], ("i",))
    return plans.ShardingPlan(Shards(split), None)


def halved(turn, met, local, layout, site, *arrays, **_):
    """Stands in for `sharded`. `met` has how many turns each op needs."""
    if on_one_device.value:
        return local(Shards(), *arrays)
    results = jax.eval_shape(functools.partial(local, Shards()), *arrays)
    signature = wrapper._signature(layout(results), site, arrays, results)
    plan = (planned if signature.planner else by_name)(signature, turn, met)
    if not plan.shards.split:
        return local(Shards(), *arrays)
    leaves, structure = jax.tree.flatten(arrays)

    def axes(side):
        return [next((i for i, at in enumerate(plan.placement(x)) if at), None) for x in side]

    def one(*leaves):
        return jax.tree.leaves(local(plan.shards, *structure.unflatten(leaves)))

    pairs = zip(leaves, axes(signature.operands), strict=True)
    halves = [jnp.stack([x, x] if at is None else jnp.split(x, 2, at)) for x, at in pairs]
    pairs = zip(jax.vmap(one, axis_name="i")(*halves), axes(signature.results), strict=True)
    joined = [y[1] if at is None else jnp.concatenate(list(y), at) for y, at in pairs]
    return jax.tree.structure(results).unflatten(joined)


@contextlib.contextmanager
def in_halves(turn):
    met = []
    dispatch._jitted.cache_clear()
    try:
        with (
            mock.patch.object(dispatch, "sharded", functools.partial(halved, turn, met)),
            mock.patch.multiple(meshes, partitions=lambda _: True, is_on_mesh=lambda _: True),
            mock.patch.object(mixtures, "_device_count", lambda _: 2),
            mock.patch.object(mixtures, "_devices", lambda _: jnp.arange(2, dtype=jnp.int32)),
            mock.patch.object(casting, "_WORTH_A_GUESS", 0),
        ):
            yield met
    finally:
        dispatch._jitted.cache_clear()


def dense(recipe, project=lambda p, x: x @ p["base"]):
    def model(p, x):
        wide = jnp.float32(x)
        h = BF16(wide * jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-6) * p["gain"])
        return x + project(p["down"], jax.nn.silu(project(p["gate"], h)) * project(p["up"], h))

    kept = ("base", "a", "b") if project is plain else ("base",)
    params = {
        name: {key: adapter(i, 256, 256, 16, BF16)[key] for key in kept}
        for i, name in enumerate(("gate", "up", "down"))
    }
    args = params | {"gain": 1 + normal(9, 256, scale=0.1)}, normal(10, 256, 256, dtype=BF16)
    return lambda: te.swap_function(model, recipe), args


def narrow(recipe):
    """Projections of one input, as q, k and v are, and one that adds their results back."""

    def model(p, x):
        q, k, v = (x @ p[name] for name in "qkv")
        return x + (jnp.sin(q) * jnp.cos(k) + jnp.sin(v)) @ p["o"]

    params = {name: normal(i, 512, 64, dtype=BF16, scale=0.05) for i, name in enumerate("qkv")}
    args = params | {"o": normal(3, 64, 512, dtype=BF16)}, normal(4, 256, 512, dtype=BF16)
    return lambda: te.swap_function(model, recipe), args


def loss(recipe):
    ids = np.random.default_rng(0).zipf(1.2, (2, 200)).astype(np.int32) % 1024

    def model(params):
        x = params["table"][ids[0]].astype(BF16)
        logits = x @ params["head"].astype(BF16)
        return optax.softmax_cross_entropy_with_integer_labels(jnp.float32(logits), ids[1]).mean()

    params = {"table": normal(0, 1024, 128), "head": normal(1, 128, 1024, scale=0.1)}
    config = {"recipe": recipe, "rules": [{"match": "head", "recipe": recipe}][: recipe == CURRENT]}
    return lambda: te.swap_function(model, config), (params,)


def recurrence(delta):
    """With two groups of keys, or with one that all heads share."""
    ids = np.arange(150, dtype=np.int32) // np.array([[70], [100]], np.int32)
    q, k = (normal(i, 2, 150, 1 + delta, 128, dtype=BF16, scale=128**-0.5) for i in (0, 1))
    gates = -jnp.abs(normal(2, 2, 150, 4, scale=0.1)), jax.nn.sigmoid(normal(3, 2, 150, 4))

    def model(q, k, x, taps, decay, beta):
        v = te.ops.causal_conv(x, taps, activation="silu", segment_ids=ids).reshape(2, 150, 4, 128)
        if delta:
            return te.ops.gated_delta_rule(q, k, v, decay, beta, segment_ids=ids)
        return te.ops.ssd(v * beta[..., None].astype(BF16), decay, k, q, segment_ids=ids)

    inputs = normal(4, 2, 150, 512, dtype=BF16), normal(5, 4, 512, scale=0.5)
    return lambda: functools.partial(model), (q, k, *inputs, *gates)


def experts(recipe):
    picks = np.random.default_rng(0).choice(4, (256, 2), p=[0.6, 0, 0.38, 0.02]).astype(np.int32)

    def model(x, weights, *kernels):
        return te.ops.moe(x, picks, weights, *kernels, recipe)

    kernels = [normal(i, 4, 256, 256, dtype=BF16, scale=1 / 16) for i in range(3)]
    inputs = normal(3, 256, 256, dtype=BF16), jax.nn.softmax(normal(4, 256, 2))
    return lambda: functools.partial(model), (*inputs, *kernels)


GEMMS = {"te_cast", "te_gemm", "te_norm_forward", "te_norm_backward"}
HEAD = {"te_logit_statistics", "te_segment_sum"}
GROUPED = {"te_grouped_gemm", "te_segment_sum"}
# What makes the layer and its arguments, its tolerance, and kernels that its shards must run.
CASES = {
    "dense-auto": (lambda: dense(PER_TOKEN), IN_A_ROW, GEMMS | {"te_activated_gemm"}),
    "narrow-auto": (lambda: narrow(PER_TOKEN), IN_A_ROW, {"te_gemm", "te_token_cast"}),
    "dense-current": (lambda: dense(CURRENT), IN_A_ROW, GEMMS),
    "dense-blocks": (lambda: dense("Float8BlockScaling"), IN_A_ROW, {"te_block_cast"}),
    "adapters": (lambda: dense(PER_TOKEN, plain), IN_A_ROW, {"te_thin_matmuls"}),
    "loss-BF16": (lambda: loss("BF16"), ROUNDED, HEAD),
    "loss-current": (lambda: loss(CURRENT), IN_A_ROW, HEAD | {"te_gemm"}),
    "loss-auto": (lambda: loss("auto"), IN_A_ROW, HEAD | {"te_gemm", "te_cast"}),
    "delta-rule": (lambda: recurrence(True), ROUNDED, {"te_causal_conv", "te_recurrence"}),
    "ssd": (lambda: recurrence(False), ROUNDED, {"te_causal_conv", "te_recurrence"}),
    "experts-BF16": (lambda: experts("BF16"), ROUNDED, GROUPED),
    "experts-auto": (lambda: experts(PER_TOKEN), IN_A_ROW, GROUPED),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    "where", [*each_slow("previewed"), pytest.param("native", marks=pytest.mark.gpu)]
)
def test_each_half_of_each_op(where, case, monkeypatch):
    monkeypatch.setattr(policy, "too_small_for_a_head", lambda _: None)
    make, tolerance, kernels = CASES[case]
    (layer, args), called, native = make(), set(), where == "native"
    with contextlib.nullcontext() if native else te.preview("h100"):
        expected = jax.jit(pulled_back(layer()))(*args)
        for turn in itertools.count():
            with in_halves(turn) as met:
                actual = jax.jit(pulled_back(layer()))(*args)
                assert_close(actual, expected, tolerance)
                assert max(met) > 1
                with contextlib.nullcontext() if native else posing_as(H100):
                    called |= set(cuda_calls(pulled_back(layer()), *args))
            if turn + 1 == max(met):
                break
    assert all(any(name.startswith(kernel) for name in called) for kernel in kernels), called
