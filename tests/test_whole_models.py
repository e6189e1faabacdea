"""A few of the generator's models, and the proof that it would catch a fault."""

import dataclasses

import jax
import numpy as np
import pytest

from te_plugin.fused.stage import Stage
from te_plugin.ops.segment_sum import lookup

from helpers import normal
from whole_models import comparison, specs


@pytest.mark.gpu
@pytest.mark.parametrize("seed", [1, 2, 4, 6, 7, 12])
def test_a_model_agrees_with_stock(seed):
    assert not comparison.compare(specs.spec_of(seed)).problems


def small(seed):
    return dataclasses.replace(specs.spec_of(seed, small=True), layers=1, scan=False)


@pytest.mark.parametrize("seed", [4, pytest.param(3, marks=pytest.mark.slow)])
def test_a_small_model_agrees_with_stock(seed):
    outcome = comparison.compare(small(seed))
    assert not outcome.problems and "cross_entropy" in " ".join(outcome.taken)


def test_a_hundred_seeds_have_every_feature():
    drawn = [specs.spec_of(seed) for seed in range(100)]
    for field in dataclasses.fields(specs.Spec):
        assert len({getattr(spec, field.name) for spec in drawn}) > 1, field.name
    assert sum(spec.tied and spec.sizes.words % 2 for spec in drawn) > 30
    assert any(spec.tied and spec.sizes.words == 50257 for spec in drawn)
    assert any(spec.recipe == "auto" and spec.large and spec.experts for spec in drawn)
    assert any(spec.sizes.width % 2 for spec in drawn)


@pytest.mark.parametrize(
    ("fault", "measure"),
    [
        (lambda x: x, None),
        (lambda x: x * 1.05, "size"),
        (lambda x: x.at[-1].set(0), "worst line"),
        (lambda x: x.at[:, -1].set(0), "worst line"),
        (lambda x: x.at[3, 5].set(np.nan), "whole"),
        (lambda x: x + normal(3, *x.shape, scale=0.15), "whole"),
    ],
)
def test_the_limits_tell_a_fault_from_fp8_noise(fault, measure):
    spec = dataclasses.replace(small(1), recipe="Float8CurrentScaling")
    noise, stock = comparison.noise_of(spec, True, False), normal(0, 2000, 300)
    moved, ours = (stock + normal(seed, *stock.shape, scale=noise.random) for seed in (1, 2))
    checks = comparison.checks([stock], [moved], [[fault(ours)]], noise)
    failed = {check.measure for check in checks if check.used > 1}
    assert measure in failed if measure else not failed


def scale_weight_gradients(patch):
    right = Stage.in_kernel_dtypes
    patch.setattr(
        Stage, "in_kernel_dtypes", lambda *xs: jax.tree.map(lambda g: 1.1 * g, right(*xs))
    )


def lose_the_last_word(patch):
    right = lookup.SEGMENT_SUM.on
    patch.setattr(
        lookup.SEGMENT_SUM,
        "on",
        lambda *xs: lambda *arrays, **options: right(*xs)(*arrays, **options).at[-1].set(0),
    )


@pytest.mark.slow
@pytest.mark.parametrize("plant", [scale_weight_gradients, lose_the_last_word])
def test_a_planted_fault_is_caught(plant):
    with pytest.MonkeyPatch.context() as patch:
        plant(patch)
        jax.clear_caches()
        spec = dataclasses.replace(small(4), quantized_head=False, tied=True)
        problems = comparison.compare(spec).problems
    jax.clear_caches()
    assert any("is off by" in problem for problem in problems)
