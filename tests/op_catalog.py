"""Each op with inputs of any number of tokens, for tests of what must hold for all of them."""

import functools

import jax.numpy as jnp
import numpy as np

import te_plugin as te
from te_plugin.ops.rotary.reference import RotarySpec
from te_plugin.ops.rotary.rotate import rotate
from te_plugin.ops.segment_sum.lookup import looked_up, summed

from helpers import BLOCKED, CURRENT, normal, on

RECIPES = ["BF16", CURRENT, "DelayedScaling", *BLOCKED]
WIDTH, EXPERTS = 64, 4


def _picks(count, *shape):
    return np.random.default_rng(0).integers(0, count, shape, np.int32)


def with_a_recipe(recipe, tokens, dtype, backend):
    """By name: a function, and the arrays that it is differentiated by."""
    x, kernel = normal(0, tokens, WIDTH, dtype=dtype), normal(1, WIDTH, WIDTH, scale=0.1)
    stack, biases = normal(2, EXPERTS, WIDTH, WIDTH, scale=0.1), normal(3, EXPERTS, WIDTH)
    options = {"recipe": recipe, "name": "layer", "backend": backend}
    sizes = np.int32([tokens // 4, 0, tokens // 2, tokens // 8])

    def moe(x, weights, stack, biases):
        chosen, own = _picks(EXPERTS, tokens, 2), {"biases": [biases] * 3, "limit": 7.0}
        return te.ops.moe(x, chosen, weights, stack, stack, stack, **own, **options)

    def loss(x, kernel):
        labels, weights = _picks(WIDTH, tokens), np.ones(tokens, np.float32)
        return te.ops.linear_cross_entropy(x, kernel, labels, weights=weights, **options)

    return {
        "cross_entropy": (loss, (x, kernel)),
        "dense": (functools.partial(te.ops.dense, **options), (x, kernel, biases[0])),
        "grouped_dense": (
            lambda x, stack, biases: te.ops.grouped_dense(x, stack, sizes, biases, **options),
            (x, stack, biases),
        ),
        "moe": (moe, (x, normal(4, tokens, 2), stack, biases)),
    }


def with_no_recipe(tokens, dtype, backend):
    x, vector = normal(0, 2, tokens, WIDTH, dtype=dtype), normal(1, WIDTH)
    scores, hidden = x.reshape(2, 1, tokens, WIDTH), _picks(2, 1, 1, tokens, WIDTH)
    table, ids = normal(2, 1, tokens, 1, WIDTH // 2), _picks(WIDTH, 2, tokens)
    kernel, kinds = normal(3, WIDTH, WIDTH), te.ops.SoftmaxType

    def public(name, **options):
        return functools.partial(getattr(te.ops, name), backend=backend, **options)

    def look_up(table):
        return looked_up(on(backend), table, jnp.asarray(ids), table[ids].astype(dtype))[0]

    return {
        "layernorm": (public("layernorm", zero_centered_gamma=True), (x, vector, vector)),
        "rmsnorm": (public("rmsnorm"), (x, vector)),
        "activation": (lambda x, y: public("activation")(x, "gelu", linear=y), (x, x)),
        "softmax": (public("softmax", mask=hidden, softmax_type=kinds.SCALED_MASKED), (scores,)),
        "causal softmax": (
            public("softmax", softmax_type=kinds.SCALED_UPPER_TRIANG_MASKED),
            (scores,),
        ),
        "grouped_gemm": (
            lambda x, w, b: public("grouped_gemm")([x], [w], [((2,), (0,))], [b])[0],
            (x, kernel, vector),
        ),
        "rotary": (
            functools.partial(rotate, on(backend), RotarySpec(epsilon=1e-6)),
            (x, table, table, vector),
        ),
        "lookup": (look_up, (kernel,)),
        "segment sum": (
            lambda x, factors: summed(on(backend), x, jnp.asarray(ids), factors, WIDTH, dtype),
            (x, normal(4, 2, tokens)),
        ),
    }


def quantized_products(recipe, x, kernel, backend):
    """What a user can do with a ScaledTensor."""
    quantize = functools.partial(te.ops.quantize, recipe=recipe, backend=backend)
    rows, columns = quantize(x, layout="both")
    weight = quantize(kernel, operand="kernel", layout="columnwise")
    grad = quantize(x, operand="grad", layout="columnwise")
    return {
        "rows": rows.dequantize(),
        "columns": columns.dequantize(),
        "fprop": te.ops.gemm(rows, weight, backend=backend),
        "wgrad": te.ops.gemm(columns, grad, ((0,), (0,)), backend=backend),
        "grouped": te.ops.grouped_gemm(
            [rows], [weight], [((1,), (0,))], [kernel[0]], backend=backend
        )[0],
    }
