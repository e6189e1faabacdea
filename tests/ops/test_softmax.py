import jax
import jax.numpy as jnp
import numpy as np
import pytest

import te_plugin as te
from te_plugin.ops import SoftmaxType
from te_plugin.runtime.probes import posing_as

from helpers import assert_close, cuda_calls, each_slow, normal, pulled_back, with_gradients
from machines import A100, CPU, H100

MASKED, CAUSAL = SoftmaxType.SCALED_MASKED, SoftmaxType.SCALED_UPPER_TRIANG_MASKED


def check(backend, kind, dtype, batch, q, k, heads, mask_batch):
    @jax.jit
    def errors(key):
        keys = jax.random.split(key, 3)
        logits, dy = (jax.random.normal(key, (batch, heads, q, k), dtype) for key in keys[:2])
        mask = jax.random.bernoulli(keys[2], 0.3, (mask_batch, 1, q, k)).at[..., 0].set(False) * 7
        visible = {MASKED: mask == 0, CAUSAL: jnp.tri(q, k, dtype=bool)}.get(kind, True)

        def ours(x):
            given = None if kind is SoftmaxType.SCALED else mask
            return te.ops.softmax(x, given, 1.7, kind, backend=backend)

        y, pull_back = jax.vjp(ours, logits)
        exact, exact_back = jax.vjp(
            lambda x: jax.nn.softmax(1.7 * x, where=visible), jnp.float32(logits)
        )
        pairs = (y, exact), (pull_back(dy)[0], exact_back(jnp.float32(dy))[0])
        leaked = jnp.where(visible, 0, abs(y) + abs(pairs[1][0])).max()
        return [(jnp.linalg.norm(jnp.float32(a) - b), jnp.linalg.norm(b)) for a, b in pairs], leaked

    norms, leaked = errors(jax.random.key(0))
    assert leaked == 0
    for difference, size in norms:
        assert 0 <= difference < size * float(jnp.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("kind", SoftmaxType)
@pytest.mark.parametrize(
    "size", [(8, 16, 16, 16), *each_slow((8, 512, 512, 16), (2, 8, 16384, 8)), (3, 37, 1021, 5)]
)
def test_values_and_gradients(backend, size, kind, dtype):
    check(backend, kind, dtype, *size, mask_batch=size[0])


@pytest.mark.parametrize("kind", [MASKED, CAUSAL])
@pytest.mark.parametrize(
    "size", [(3, 70, 3, 2), (2, 5, 32767, 1), *each_slow((2, 1030, 1032, 1), (2, 5, 32768, 1))]
)
def test_odd_sizes_and_a_shared_mask(backend, size, kind):
    check(backend, kind, jnp.bfloat16, *size, mask_batch=1)


def test_one_key_and_fully_hidden_rows(backend):
    logits, mask = normal(0, 1, 2, 2, 1, dtype=jnp.bfloat16), np.array([0, 1]).reshape(1, 1, 2, 1)
    y, (dx,) = with_gradients(
        lambda x: te.ops.softmax(x, mask, 1.0, MASKED, backend=backend), logits
    )
    assert np.float32(y).ravel().tolist() == [1, 0, 1, 0]
    assert not dx.any()


def test_vmap_equals_a_loop(backend):
    step = pulled_back(lambda x: te.ops.softmax(x, softmax_type=CAUSAL, backend=backend))
    logits = normal(0, 2, 3, 1, 2, 8, 8, dtype=jnp.float16)
    mapped = jax.jit(jax.vmap(jax.vmap(step)))(logits)
    assert_close(jax.tree.map(lambda y: y[1, 2], mapped), step(logits[1, 2]), 1e-3)


def test_only_the_output_is_saved():
    logits = jax.ShapeDtypeStruct((2, 2, 8, 8), jnp.bfloat16)
    pull_back = jax.eval_shape(lambda x: jax.vjp(te.ops.softmax, x)[1], logits)
    assert [(x.shape, x.dtype) for x in jax.tree.leaves(pull_back) if x.size] == [
        (logits.shape, logits.dtype)
    ]


@pytest.mark.parametrize(
    ("machine", "keys", "dtype", "available"),
    [
        (H100, 1, jnp.float16, True),
        (A100, 16385, jnp.bfloat16, True),
        (H100, 32769, jnp.bfloat16, False),
        (H100, 64, jnp.float32, False),
        (CPU, 64, jnp.bfloat16, False),
    ],
)
def test_availability_is_what_runs(machine, keys, dtype, available):
    logits = jax.ShapeDtypeStruct((2, 3, 4, keys), dtype)
    with posing_as(machine):
        assert (
            te.ops.is_softmax_kernel_available(SoftmaxType.SCALED, *logits.shape, dtype)
            == available
        )
        assert cuda_calls(te.ops.softmax, logits) == ["te_softmax"] * available
        if not available:
            with pytest.raises(ValueError, match="never falls back"):
                jax.eval_shape(lambda x: te.ops.softmax(x, backend="cuda"), logits)


def test_bad_arguments():
    logits, mask = jnp.ones((2, 3, 4, 5)), jnp.ones((2, 3, 4, 5))
    for arguments, message in [
        (
            (logits[:, :2], mask, 1.0, MASKED),
            r"mask is \(2, 3, 4, 5\), and the logits are \(2, 2, 4, 5\)",
        ),
        ((logits, None, 1.0, MASKED), "mask is None"),
        ((logits, mask), "SCALED takes no mask"),
        ((logits[0],), "batch, heads, queries, keys"),
        ((logits, None, 1.0, "scaled"), "Give a te.ops.SoftmaxType"),
    ]:
        with pytest.raises(ValueError, match=message):
            te.ops.softmax(*arguments)
