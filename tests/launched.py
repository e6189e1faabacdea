"""A small program, and how to compare its runs with and without `te.install`."""

import contextlib
import warnings

import jax
import jax.numpy as jnp
import pytest

import te_plugin as te
from te_plugin.errors import FallbackWarning

from helpers import CURRENT, assert_close, error, normal

DELAYED = te.recipe.DelayedScaling(amax_history_len=4)
PARAMS, X = {"w": normal(0, 16, 16) / 4}, normal(1, 8, 16)
MODES = pytest.mark.parametrize(
    "mode", [lambda fn: fn, lambda fn: jax.jit(fn)], ids=["eager", "jit"]
)


def loss(params, x=X):
    return jnp.square(jax.nn.relu(x @ params["w"]) - x).mean()


@contextlib.contextmanager
def installed(recipe=CURRENT):
    """Gives the launcher's warnings, when it ends."""
    said = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FallbackWarning)
        with te.install({"recipe": recipe, "backend": "reference"}):
            yield said
    said += [str(each.message) for each in caught if each.category is FallbackWarning]


def assert_swapped(program, recipe=CURRENT):
    """`program` gives its arrays, and what else it did."""
    want, did = program()
    with installed(recipe) as said:
        got, does = program()
    assert does == did and not said
    assert_close(got, want, 0.25)
    assert max(jax.tree.leaves(jax.tree.map(error, got, want))) > 1e-3


def assert_stock(program, cause, recipe=CURRENT):
    want, did = program()
    with installed(recipe) as said:
        got, does = program()
    assert does == did and [cause in each for each in said] == [True], said
    assert_close(got, want, 1e-5)
