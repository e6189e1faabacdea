"""Swaps each of Levanter's tiled losses, and compares its values and gradients with stock's.

Those that Levanter runs on a GPU are plain JAX, so its checks of the device are turned off.
"""

import functools
from unittest import mock

import haliax as hax
import jax
import numpy as np
from levanter.kernels.pallas.fused_cross_entropy_loss import BlockSizes, batched_xla, xla
from levanter.models.loss import fused_cross_entropy_loss_and_logsumexp_penalty

import te_plugin as te

TOKENS, WIDTH, WORDS = 300, 24, 200
TILES = BlockSizes(b_block_size=128, h_block_size=16, v_block_size=64)
random = np.random.default_rng(0)
PARAMS = {"head": random.standard_normal((WIDTH, WORDS), np.float32) / 3}
X = random.standard_normal((TOKENS, WIDTH), np.float32)
LABELS = random.integers(0, WORDS, TOKENS, np.int32)
STRAYS = [-100, -1, -WORDS, 0, WORDS - 1, WORDS, 255, 256, 2**31 - 1, -(2**31)]


def compare(name, loss, *cases):
    def stock(params, x, labels):
        return loss(x, labels, params["head"])

    def results(fn, labels):
        y, pull_back = jax.vjp(lambda *floats: fn(*floats, labels), PARAMS, X)
        draw = np.random.default_rng(1).standard_normal
        cotangents = jax.tree.map(lambda a: draw(a.shape, np.float32), y)
        return jax.tree.leaves((y, pull_back(cotangents)))

    fused = te.swap_function(stock, "BF16")
    layers = te.explain(fused, PARAMS, X, LABELS).layers
    assert any(each.kind == "cross_entropy" and each.fused_with for each in layers), layers
    ours, theirs = (jax.jit(functools.partial(results, fn)) for fn in (fused, stock))
    for labels in LABELS, *cases:
        for a, b in zip(*jax.device_get((ours(labels), theirs(labels))), strict=True):
            np.testing.assert_allclose(a, b, 1e-4, 2e-5 * np.abs(b[np.isfinite(b)]).max())
    print(f"{name}: fused and equal")


def on_a_mesh(x, labels, w):
    """As the trainer calls it: in a shard_map over the batch, and with a z-loss."""
    arrays = hax.named(x, ("batch", "embed")), hax.named(w, ("embed", "vocab"))
    labels, options = hax.named(labels, "batch"), {"logsumexp_weight": 0.01, "block_size": 64}
    loss = fused_cross_entropy_loss_and_logsumexp_penalty
    return loss(*arrays, "embed", "vocab", labels, **options).array


streaming = xla.linear_softmax_cross_entropy_loss_xla
batched = batched_xla.linear_softmax_cross_entropy_loss_batched_xla
strays = [np.array([label, *LABELS[1:]], np.int32) for label in STRAYS]
for cap in None, 3.0:
    for name, loss, rows in [
        ("xla", streaming, None),
        ("xla_fast_bwd", functools.partial(streaming, fast_backward=True), None),
        ("batched_xla", batched, None),
        ("batched_xla on an H100", batched, 128),
    ]:
        jax.clear_caches()
        with mock.patch.multiple(
            batched_xla,
            _validate_input_contract=mock.Mock(),
            _h100_full_vocab_b_tiled_block_size=mock.Mock(return_value=rows),
        ):
            compare(name, functools.partial(loss, block_sizes=TILES, logit_soft_cap=cap), *strays)

mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,))
with jax.set_mesh(mesh), hax.axis_mapping({"batch": "data"}):
    compare("on a mesh", on_a_mesh)
