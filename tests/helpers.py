import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import te_plugin as te
from te_plugin.runtime import resolver

CURRENT = "Float8CurrentScaling"
BLOCKED = ["Float8RowwiseScaling", "Float8BlockScaling", "MXFP8BlockScaling", "NVFP4BlockScaling"]
ANY_SCALES = te.recipe.Float8BlockScaling(use_f32_scales=True)
# The arithmetic of auto, whatever a layer's size.
PER_TOKEN = te.recipe.Float8CurrentScaling(fp8_format="E4M3", accumulation="fast", per_token=True)
DTYPES = [jnp.bfloat16, jnp.float16, jnp.float32]


def on(backend):
    """The back end of that name, for the ops' own interfaces."""
    return resolver.Backend(backend, te.capabilities())


def nnx_or_skip():
    """Flax's NNX does not import beside every jax."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def each_slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def normal(seed, *shape, dtype=jnp.float32, scale=1.0):
    values = np.random.default_rng(seed).standard_normal(shape, np.float32) * np.float32(scale)
    return jnp.asarray(values.astype(dtype))


def random_like(seed, tree, scale=1.0):
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten(
        normal(seed + i, *x.shape, dtype=x.dtype, scale=scale) for i, x in enumerate(leaves)
    )


def init(model, *args):
    """Variables with no bias at zero and no norm scale at one, where mistakes could hide."""
    variables = jax.jit(model.init)(jax.random.key(0), *args)
    noise = random_like(7, variables["params"], scale=0.05)
    params = jax.tree.map(lambda a, b: np.asarray(a) + np.asarray(b), variables["params"], noise)
    return {**variables, "params": jax.tree.map(jnp.asarray, params)}


def error(actual, desired):
    actual, desired = (np.asarray(x).astype(np.float64) for x in (actual, desired))
    assert actual.shape == desired.shape
    assert np.linalg.norm(desired) > 0, "a reference of zero tests nothing"
    return np.linalg.norm(actual - desired) / np.linalg.norm(desired)


def assert_close(actual, desired, tolerance):
    """The same tree, and each leaf within `tolerance` of the reference's norm."""
    assert jax.tree.structure(actual) == jax.tree.structure(desired)
    for (path, a), b in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(desired), strict=True
    ):
        assert error(a, b) <= tolerance, f"{jax.tree_util.keystr(path)}: {error(a, b):.3g}"


def assert_identical(actual, desired):
    assert jax.tree.structure(actual) == jax.tree.structure(desired)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(desired), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        np.testing.assert_array_equal(a.ravel().view(np.uint8), b.ravel().view(np.uint8))


def pulled_back(fn):
    """`fn`'s result and its arguments' gradients, for a random cotangent."""

    def run(*args):
        y, pull_back = jax.vjp(fn, *args)
        return y, pull_back(random_like(99, y))

    return run


def with_gradients(fn, *args):
    return jax.jit(pulled_back(fn))(*args)


def layers_of(fn, *args, **kwargs):
    return {layer.path: layer for layer in te.explain(fn, *args, **kwargs).layers}


def cuda_equations(fn, *args):
    """The kernels in the program that XLA would be given for a GPU, once inlined and pruned."""
    from jax._src.interpreters.partial_eval import dce_jaxpr

    def walk(jaxpr):
        for eqn in jaxpr.eqns:
            if eqn.primitive.name == "ffi_call":
                yield eqn
            for inner in jax.extend.core.jaxprs_in_params(eqn.params):
                yield from walk(inner)

    traced = jax.jit(fn).trace(*args)
    calls = list(walk(dce_jaxpr(traced.jaxpr.jaxpr, True)[0]))
    lowered = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert set(re.findall(r"custom_call @(te_\w+)", lowered)) == {
        eqn.params["target_name"] for eqn in calls
    }
    return calls


def cuda_calls(fn, *args):
    return [eqn.params["target_name"] for eqn in cuda_equations(fn, *args)]
