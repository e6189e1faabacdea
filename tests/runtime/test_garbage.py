import gc

import jax.numpy as jnp
import pytest

import te_plugin as te
from te_plugin.runtime.garbage import older_collections_deferred


@pytest.fixture
def thresholds():
    before = gc.get_threshold()
    gc.set_threshold(600, 9, 8)
    yield 600, 9, 8
    gc.set_threshold(*before)


def test_only_the_youngest_garbage_is_collected_while_a_step_is_traced(thresholds):
    seen = []

    def step(x):
        seen.append(gc.get_threshold())
        return 2 * x

    te.with_scales(step)({}, jnp.ones(3))
    assert seen[0][0] == thresholds[0]
    assert seen[0][1] > 10**6
    assert gc.get_threshold() == thresholds


def test_a_step_that_raises_leaves_the_collector_as_it_was(thresholds):
    with pytest.raises(ZeroDivisionError):
        te.with_scales(lambda: 1 / 0)({})
    assert gc.get_threshold() == thresholds


def test_blocks_may_end_in_any_order_as_those_of_two_threads_do(thresholds):
    first, second = older_collections_deferred(), older_collections_deferred()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    second.__exit__(None, None, None)
    assert gc.get_threshold() == thresholds
