"""The launcher's copy of the scale state."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import te_plugin as te
from te_plugin.errors import UsageError
from te_plugin.step.packed import with_tables

from helpers import assert_identical, normal

PARAMS = {
    "stacked": normal(0, 2, 16, 16) / 4,
    "last": normal(1, 16, 16),
    "other": normal(2, 16, 16),
}
X = normal(3, 16, 16)


class LacksError(Exception):
    pass


def model(p, x, last):
    return lax.scan(lambda x, w: (x @ w, None), x, p["stacked"])[0] @ p[last]


def steps(backend):
    short, long = (te.recipe.DelayedScaling(amax_history_len=n) for n in (2, 3))
    config = {"recipe": long, "backend": backend, "rules": [{"match": "last", "recipe": short}]}
    apply = te.swap_function(model, config)
    return [lambda p, x, last=last: apply(p, x, last) for last in ("last", "other")]


def grown(tables, step, params=PARAMS):
    with pytest.raises(LacksError) as lack:
        jax.eval_shape(lambda: with_tables(lambda: step(params, X), tables, LacksError))
    return tables + jax.tree.map(jnp.zeros_like, lack.value.args[0])


def test_tables_hold_what_the_documented_state_does(backend):
    first, second = steps(backend)
    tables = grown(grown((), first), second)
    assert [table.amax_history.shape for table in tables] == [(4, 3), (2, 2), (2, 3)]
    scales = te.init_scales(lambda *args: (first(*args), second(*args)), PARAMS, X)
    for size, step in enumerate([first, second, first], 1):
        want, scales = jax.jit(te.with_scales(step))(scales, PARAMS, size * X)
        run = jax.jit(lambda t, p, x, step=step: with_tables(lambda: step(p, x), t, LacksError))
        got, tables = run(tables, PARAMS, size * X)
        assert_identical(got, want)
    for table in tables:
        entries = [scales[name][path][operand] for name, path, operand in table.layout.sites]
        for field in ("scale", "amax_history"):
            flat = np.concatenate([entry[field].ravel() for entry in entries])
            assert flat.any()
            np.testing.assert_array_equal(getattr(table, field).ravel(), flat)


def test_a_layer_whose_stack_has_changed_is_refused():
    step, deeper = steps("reference")[0], PARAMS | {"stacked": jnp.ones((3, 16, 16))}
    tables = grown((), step)
    with pytest.raises(UsageError, match="'stacked' has another stack"):
        jax.eval_shape(lambda: with_tables(lambda: step(deeper, X), tables, LacksError))
