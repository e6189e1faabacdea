"""A mask is the same as the model's for all integers, even where the model's sums wrap around."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import te_plugin as te
from te_plugin.ir import layouts
from te_plugin.ir.graph import Graph
from te_plugin.ir.views import View
from te_plugin.layers.attention import conditions
from te_plugin.layers.attention.masks import MaskReader, two_valued
from te_plugin.symbolic.ranges import of_array

from helpers import assert_close, each_slow, normal, pulled_back

BATCH, TOKENS = 2, 12
LEAST, GREATEST = -(2**31), 2**31 - 1
QKV = [normal(seed, BATCH, TOKENS, 2, 16, dtype=jnp.bfloat16) for seed in range(3)]
PARAMS = {"unused": np.zeros(1, np.float32)}
SCORES = BATCH, 1, TOKENS, TOKENS
TYPES = [*[np.int32] * 6, np.uint32, np.int8, np.uint8, np.int16, np.int64, np.float32]


def extremes(rng, dtype, *shape):
    """Small numbers, or those mixed with numbers near the type's ends."""
    info = np.iinfo(np.int32 if dtype == np.float32 else dtype)
    bases = [0] if rng.random() < 0.3 else [0, 0, info.min, info.max, info.max // 2 + 1]
    count = int(np.prod(shape))
    numbers = [rng.choice(bases) + rng.randint(-3, 3) for _ in range(count)]
    return np.array([min(max(n, info.min), info.max) for n in numbers], dtype).reshape(shape)


def random_mask(seed, dtype):
    """A function of positions and of a number for each example."""

    def mask(positions, numbers):
        rng = random.Random(seed)
        narrow = rng.choice([dtype, dtype, np.int16])
        index = jnp.arange(TOKENS, dtype=dtype)
        own = rng.choice(
            [positions, positions.astype(narrow).astype(dtype), (positions > 0).cumsum(1, dtype)]
        )
        pairs = [(index[:, None], index), (own[:, None, :, None], own[:, None, None])]

        def bound():
            known = jnp.asarray(extremes(rng, dtype))
            return rng.choice([known, known, numbers[0], numbers[:, None, None, None]])

        def shifted(x):
            return rng.choice([x, x, x + bound(), x - bound(), bound() - x, -x])

        def comparison():
            q, k = rng.choice(pairs)
            q, k = rng.choice([(q, k), (k, q), (q, rng.choice(pairs)[1])])
            sides = rng.choice(
                [
                    (shifted(q), shifted(k)),
                    (shifted(q - k), bound()),
                    (abs(shifted(q - k)), bound()),
                    (shifted(k), bound()),
                    (q - k, shifted(q)),
                ]
            )
            wider = np.int64 if dtype != np.float32 and rng.random() < 0.1 else dtype
            compare = rng.choice([lax.lt, lax.le, lax.gt, lax.ge, lax.eq])
            a, b = rng.sample([jnp.broadcast_to(x.astype(wider), SCORES) for x in sides], 2)
            return ~compare(a, b) if rng.random() < 0.3 else compare(a, b)

        return comparison() & comparison() if rng.random() < 0.3 else comparison()

    return mask


def check_the_reading(seed):
    rng = random.Random(seed)
    mask = random_mask(seed, dtype := rng.choice(TYPES))
    given = [(extremes(rng, dtype, BATCH, TOKENS), extremes(rng, dtype, BATCH)) for _ in range(6)]
    graph = Graph(jax.make_jaxpr(mask)(*given[0]))
    (result,) = graph.sink.inputs
    view = View(result, layouts.numbered(SCORES))
    condition = two_valued(MaskReader().read(view)).where(True)
    if condition is None:
        return
    computed = [out for node in graph.nodes for out in node.outputs]
    constants = {v: v.constant for n in graph.nodes for v in n.inputs if v.constant is not None}
    graph.sink.inputs = computed

    @jax.jit
    def read(*args):
        arrays = dict(zip([*graph.inputs, *computed], [*args, *graph.run(args, {})], strict=True))
        arrays = {value: jnp.asarray(x) for value, x in (arrays | constants).items()}
        dims = conditions.ScoreAxes(*view.dims)
        exact = conditions.visibility(condition, arrays, dims)
        linear, differences = conditions.with_differences(condition, arrays, dims)
        slow, wrong = linear.dense(TOKENS, TOKENS), False
        for each in differences:
            orders, rows = each.as_orders()
            linear, wrong, slow = linear & orders, wrong | rows, slow & each.dense()
        fast = jnp.where(wrong, slow, linear.dense(TOKENS, TOKENS))
        blind = linear.blind_rows(TOKENS, TOKENS)
        forms = exact.dense(TOKENS, TOKENS), slow, fast
        return forms, wrong, False if blind is None else blind, [arrays[v] for v in computed]

    for args in given:
        forms, wrong, blind, arrays = jax.device_get(read(*args))
        expected = arrays[computed.index(result)]
        for form in forms:
            np.testing.assert_array_equal(np.broadcast_to(form, SCORES), expected, f"seed {seed}")
        assert (wrong | (blind != expected.any(-1, keepdims=True))).all(), seed
        for value, x in zip(computed, arrays, strict=True):
            if value.dtype.kind in "iu":
                low, high, _ = of_array(value)
                assert low <= int(x.min()) <= int(x.max()) <= high, seed


@pytest.mark.parametrize("first", [0, *each_slow(*range(25, 400, 25))])
def test_what_is_read_of_a_random_mask_is_that_mask(first):
    with jax.enable_x64():
        for seed in range(first, first + 25):
            check_the_reading(seed)


def attention(mask_of):
    def attend(_, given, q, k, v):
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k).astype(jnp.float32) / 4
        weights = jax.nn.softmax(jnp.where(mask_of(given), scores, -1e30))
        return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(v.dtype), v)

    return attend


def behind(positions=None):
    positions = jnp.arange(TOKENS)[None] if positions is None else positions
    return positions[:, None, :, None] - positions[:, None, None]


NUMBERS = np.int32([3, GREATEST, GREATEST - 4, LEAST, LEAST + 2, -2, 0])
# In order, across the end of int32, and far apart.
POSITIONS = np.stack(
    [
        np.arange(2 * TOKENS) % 9,
        GREATEST - 5 + np.arange(2 * TOKENS),
        np.resize([LEAST, 0, GREATEST, 2, LEAST + 1], 2 * TOKENS),
    ]
).astype(np.int32)
POSITIONS = POSITIONS.reshape(-1, BATCH, TOKENS)
MASKS = {
    "distance": (lambda w: abs(behind()) < w, NUMBERS, "ids"),
    "window": (lambda w: (behind() >= 0) & (behind() < w), NUMBERS, "causal, ids"),
    "first key": (lambda w: jnp.arange(TOKENS) > jnp.arange(TOKENS)[:, None] - w, NUMBERS, "ids"),
    "length": (lambda n: jnp.arange(TOKENS) < n, NUMBERS, "lengths"),
    "constant": (lambda _: (behind() >= 0) & (behind() < GREATEST), NUMBERS[:1], "causal"),
    "close positions": (lambda p: abs(behind(p)) <= 2, POSITIONS, "ids"),
    "window of positions": (lambda p: (behind(p) >= 0) & (behind(p) < 3), POSITIONS, "ids"),
    "earlier positions": (
        lambda p: p[:, None, None] < p[:, None, :, None],
        POSITIONS,
        "padding, ids",
    ),
}


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.sampled
def test_flash_attention_at_the_ends_of_int32(flash, name):
    mask_of, cases, features = MASKS[name]
    cases = jnp.asarray(cases)
    swapped = te.swap_function(stock := attention(mask_of), "BF16")
    (layer,) = te.explain(swapped, PARAMS, cases[0], *QKV).layers
    assert layer.reason.split(";")[0].endswith(f"flash attention, {features}")
    ours, theirs = (
        jax.jit(lambda given, fn=fn: pulled_back(lambda *qkv: fn(PARAMS, given, *qkv))(*QKV))
        for fn in (swapped, stock)
    )
    for given in cases:
        # Where all rows are blind, the queries and keys have no gradient.
        actual, expected = (jnp.stack(jax.tree.leaves(fn(given))) for fn in (ours, theirs))
        assert_close(actual, expected, 0.02)
