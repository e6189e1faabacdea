"""Weights that are decoded, merged, normalized or joined, and their look-alikes that hold data."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import te_plugin as te
from te_plugin.errors import FallbackWarning

from coded_weights import BASE, BF16, FP8, INT8, K, X, integers, steps
from differential.comparison import Identity, exact_h100
from helpers import (
    CURRENT,
    assert_close,
    each_slow,
    error,
    layers_of,
    normal,
    with_gradients,
)

LEVELS = np.sinh(np.linspace(-1.5, 1.5, 16, dtype=np.float32)) / 8


def nf4(p, levels=LEVELS):
    codes = jnp.stack([p["base"] >> 4, p["base"] & 15], -1).reshape(-1, 16)
    return (jnp.asarray(levels)[codes] * p["step"][:, None]).reshape(K, K)


def gptq(p):
    codes = (p["base"][:, None] >> np.arange(0, 32, 4, np.int32)[None, :, None]) & 15
    return (codes.reshape(K, K) - 8) * p["step"][p["group"]]


def dora(p):
    merged = p["base"] + 2.0 * p["a"] @ p["b"]
    return p["gain"] * merged / jnp.linalg.norm(merged, axis=0)


@jax.custom_vjp
def rounded(w):
    return jnp.round(w * 16) / 16


rounded.defvjp(lambda w: (rounded(w), None), lambda _, dw: (3 * dw,))

ADAPTER = {"a": normal(4, K, 4) / 6, "b": normal(5, 4, K) / 2}
NF4 = {"base": integers(np.uint8, K * K // 2, low=0, high=256), "step": steps(64, size=1)}
# Each has its arrays, of which `base` is the largest, and the weight that it makes of them.
SPELLINGS = {
    "int8": (INT8, lambda p: p["base"].astype(jnp.float32) * p["step"]),
    "int8, transposed, with a zero point": (
        {**INT8, "zero": normal(6, K)},
        lambda p: (p["step"][:, None] * (p["base"] - p["zero"][:, None])).T,
    ),
    "int4 in groups": (
        {"base": integers(jnp.int4, K, K, low=-8, high=8), "step": steps(2, 1, K, size=0.02)},
        lambda p: (p["base"].astype(jnp.float32).reshape(2, -1, K) * p["step"]).reshape(K, K),
    ),
    "nf4": (NF4, nf4),
    "nf4 with its codebook": (
        {**NF4, "levels": jnp.asarray(LEVELS)},
        lambda p: nf4(p, p["levels"]),
    ),
    "gptq": (
        {
            "base": integers(np.int32, K // 8, K, low=-(2**31), high=2**31),
            "step": steps(2, K, size=0.02),
            "group": jnp.arange(K) % 2,
        },
        gptq,
    ),
    "fp8 in tiles": (
        {"base": (BASE * 99).astype(FP8), "step": steps(2, 2, size=0.01)},
        lambda p: p["base"].astype(jnp.float32) * p["step"].repeat(16, 0).repeat(16, 1),
    ),
    "merged": ({"base": BASE, **ADAPTER}, lambda p: p["a"] @ p["b"] + p["base"]),
    "decoded and merged": (
        {**INT8, **ADAPTER},
        lambda p: p["base"] * p["step"] + jnp.einsum("kr,rn->kn", p["a"], p["b"]),
    ),
    "dora": ({"base": BASE, **ADAPTER, "gain": steps(K, size=1)}, dora),
    "joined": (
        {"base": BASE[:, 8:], "rest": BASE[:, :8]},
        lambda p: jnp.concatenate([p["rest"], p["base"]], 1),
    ),
    "permuted": ({"base": BASE, "order": jnp.arange(K)[::-1]}, lambda p: p["base"][p["order"]]),
    "masked": ({"base": BASE, "mask": BASE > 0}, lambda p: jnp.where(p["mask"], p["base"], 0)),
    "with its own derivative": ({"base": BASE}, lambda p: rounded(p["base"])),
    "made in a loop": (INT8, lambda p: lax.map(lambda row: row * p["step"], p["base"])),
}
each_spelling = pytest.mark.parametrize("name", SPELLINGS)


def split(arrays):
    """Those that can have a gradient, and the others."""
    wide = {k: x for k, x in arrays.items() if x.dtype in (jnp.float32, BF16)}
    return wide, {k: x for k, x in arrays.items() if k not in wide}


def results(fn, arrays, x=X):
    wide, codes = split(arrays)
    return with_gradients(lambda wide, x: fn({**wide, **codes}, x), wide, x)


def taken(fn, *args):
    found = te.explain(fn, *args).layers
    return [each.path for each in found if each.kind == "dense" and each.backend != "stock"]


def assert_exact(model, arrays, paths):
    """With casts that do not round, so that any mistake shows."""
    with exact_h100():
        swapped = te.swap_function(model, Identity())
        assert taken(swapped, arrays, X) == paths
        assert_close(results(swapped, arrays), results(model, arrays), 1e-5)


@pytest.mark.sampled
@each_spelling
def test_values_and_gradients(name):
    arrays, weight = SPELLINGS[name]
    assert_exact(lambda p, x: x + jax.nn.gelu(x) @ weight(p), arrays, ["base"])


@pytest.mark.sampled
@each_spelling
@pytest.mark.parametrize("mix", [jnp.multiply, jnp.add])
def test_one_that_depends_on_data_is_not_taken(name, mix):
    arrays, weight = SPELLINGS[name]
    swapped = te.swap_function(lambda p, x: x @ mix(weight(p), x.mean()), CURRENT)
    assert not taken(swapped, arrays, X)


def test_a_codebook_that_is_data_is_not_taken():
    swapped = te.swap_function(lambda p, x: x @ nf4(p, x[0, 0, :16]), CURRENT)
    assert not taken(swapped, NF4, X)


def test_learned_queries_are_no_experts():
    def model(p, x):
        return jnp.einsum("hqd,hkd->hqk", (p["latents"] @ p["w"]).reshape(2, -1, K), x)

    assert not taken(te.swap_function(model, CURRENT), {"latents": BASE[:8], "w": BASE}, X)


def test_codes_that_the_matmul_widens():
    assert_exact(lambda p, x: x @ p["base"] * p["step"], INT8, ["base"])


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["int8", "dora", "widened"])
def test_a_head_with_its_loss(name):
    arrays, weight = SPELLINGS.get(name, (INT8, None))

    def model(p, x):
        logits = x @ weight(p) if weight else (x * p["step"]) @ p["base"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, np.arange(16).reshape(2, 8))

    with exact_h100():
        swapped = te.swap_function(model, Identity())
        assert layers_of(swapped, arrays, X)["base/loss"].backend != "stock"
        assert_close(results(swapped, arrays), results(model, arrays), 1e-5)


EDITS = [
    lambda w, p: w.T,
    lambda w, p: -0.5 * w,
    lambda w, p: w * p["gain"],
    lambda w, p: w + p["a"] @ p["b"],
    lambda w, p: w * lax.rsqrt(jnp.square(w).mean(0)),
    lambda w, p: jnp.concatenate(jnp.split(w, 2)[::-1]),
    lambda w, p: jnp.split(jnp.tile(w, 2), 2, 1)[1],
    lambda w, p: w + lax.stop_gradient(jnp.sign(w) - w),
    lambda w, p: jax.checkpoint(jnp.tanh)(w),
    lambda w, p: jax.jit(jnp.sin)(w),
]


@pytest.mark.parametrize("seed", [0, *each_slow(*range(1, 24))])
def test_random_weights_that_share_their_steps(seed):
    """Each is read by two layers, and is made of the one before."""
    edits = np.random.default_rng(seed).choice(EDITS, (3, 2))

    def model(p, x):
        w = p["base"] * p["gain"] + p["a"] @ p["b"]
        for first, second in edits:
            w = second(first(w, p), p)
            x = x + jax.nn.gelu(x @ w / 4) @ w.T / 4
        return x, w

    arrays = SPELLINGS["dora"][0]
    with exact_h100():
        swapped = te.swap_function(model, Identity())
        assert set(taken(swapped, arrays, X)) == {"base"}
        assert_close(results(swapped, arrays), results(model, arrays), 1e-4)


def scanned(weight):
    layer = jax.checkpoint(lambda x, p: (x + jnp.tanh(x @ weight(p)), None))
    return lambda p, x: lax.scan(layer, x, p)[0]


def indexed(weight):
    def layer(p, i, x):
        return x + jnp.tanh(x @ weight(jax.tree.map(lambda stack: stack[i], p)))

    return lambda p, x: lax.fori_loop(0, 2, lambda i, x: layer(p, i, x), x)


def before_the_scan(weight):
    return lambda p, x: scanned(lambda w: w)(jax.vmap(weight)(p), x)


def stacked(arrays):
    return jax.tree.map(lambda x: jnp.stack([x, x[::-1]]), arrays)


@pytest.mark.sampled
@pytest.mark.parametrize("loop", [scanned, indexed, before_the_scan])
@pytest.mark.parametrize("name", ["int8", "nf4", "gptq", "dora"])
def test_in_loops(name, loop):
    arrays, weight = SPELLINGS[name]
    # A slice that data picks may be a token's embedding, so its product is a layer.
    paths = ["b", "base"] if (name, loop) == ("dora", indexed) else ["base"]
    assert_exact(loop(weight), stacked(arrays), paths)


def test_experts():
    def model(p, x):
        return lax.ragged_dot(x[0], p["base"] * p["step"][:, None], jnp.array([3, 5]))

    arrays = stacked(INT8)
    swapped = te.swap_function(model, CURRENT)
    assert layers_of(swapped, arrays, X)["base"].recipe == CURRENT
    got, want = results(swapped, arrays), results(model, arrays)
    assert_close(got, want, 0.15)
    assert error(got[0], want[0]) > 0.01


@pytest.mark.parametrize("name", ["int8", "nf4", "dora"])
def test_no_wide_copy_of_the_weights_is_saved(name):
    arrays, weight = SPELLINGS[name]

    def model(p, x):
        return lax.scan(lambda x, p: (x @ weight(p), None), x, p)[0]

    def saved(fn):
        wide, codes = split(stacked(arrays))
        kept = jax.eval_shape(lambda *a: jax.vjp(lambda p, x: fn(p | codes, x), *a)[1], wide, X)
        return sum(x.size == 2 * K * K and x.dtype.itemsize > 1 for x in jax.tree.leaves(kept))

    stored = name == "dora"
    assert saved(te.swap_function(model, CURRENT)) == stored < saved(model)


def test_each_layer_has_scales_and_an_older_state_opens():
    def model(p, x):
        return (scanned(SPELLINGS["int8"][1])({k: p[k] for k in INT8}, x) @ p["plain"]).sum()

    swapped, arrays = te.swap_function(model, "DelayedScaling"), {**stacked(INT8), "plain": BASE}
    step = jax.grad(swapped, 1)
    whole = te.init_scales(step, arrays, X)
    assert whole["default"]["base"]["kernel"]["scale"].shape == (2,)
    older = {"default": {"plain": whole["default"]["plain"]}}
    with pytest.warns(FallbackWarning, match="no entry for the layer 'base'"):
        _, after = jax.eval_shape(te.with_scales(step), older, arrays, X)
    assert jax.tree.structure(after) == jax.tree.structure(older)


def launched(loss, capsys, *args):
    """The layers that the launcher takes, if it gives the stock gradient."""
    want = jax.jit(jax.grad(loss))(*args)
    with exact_h100(), te.install(Identity()):
        got = jax.jit(lambda *args: jax.grad(loss)(*args))(*args)
    assert_close(got, want, 1e-5)
    rows = map(str.split, capsys.readouterr().err.splitlines())
    return {row[1] for row in rows if row[2:4] == ["dense", "Identity"]}


@pytest.mark.sampled
@each_spelling
@pytest.mark.parametrize("first", ["x", *each_slow("tokens")])
def test_frozen_under_the_launcher(name, first, capsys):
    arrays, weight = SPELLINGS[name]
    trained = {"last": BASE, **{k: x for k, x in arrays.items() if k in ADAPTER}}
    frozen = {"embed": BASE + 1, **{k: x for k, x in arrays.items() if k not in ADAPTER}}

    def loss(trained, frozen, batch):
        x = jnp.tanh(batch["x"]) if first == "x" else frozen["embed"][batch["tokens"]]
        return jnp.square(x @ weight(trained | frozen) @ trained["last"]).mean()

    batch = {"x": X, "tokens": integers(np.int32, 2, 8, low=0, high=K)}
    assert launched(loss, capsys, trained, frozen, batch) == {"base", "last"}


DATA = {
    "scaled by the input": lambda base, batch, key: base["base"] * base["step"] * batch["x"].mean(),
    "scaled by a target": lambda base, batch, key: base["base"] * base["step"] * batch["y"][0],
    "dropped out": lambda base, batch, key: base["base"] * jax.random.uniform(key, (K, K)) / 99,
    "normalized features": lambda base, batch, key: jnp.tanh(batch["y"]),
    "one-hot labels": lambda base, batch, key: jax.nn.one_hot(base["ids"], K),
}


@pytest.mark.parametrize("name", DATA)
def test_the_launcher_takes_no_data_for_a_weight(name, capsys):
    def loss(trained, base, batch, key):
        return jnp.square(batch["x"] @ trained["first"] @ DATA[name](base, batch, key)).mean()

    args = {"first": BASE}, {**INT8, "ids": jnp.arange(K)}, {"x": X, "y": BASE + 1}
    assert launched(loss, capsys, *args, jax.random.PRNGKey(0)) == {"first"}


def test_pixels_are_no_codes(capsys):
    def loss(trained, frozen, pixels):
        return jnp.square(pixels / 255 @ frozen["patches"] @ trained["last"]).mean()

    pixels = integers(np.uint8, 64, K, low=0, high=256)
    assert launched(loss, capsys, {"last": BASE}, {"patches": -BASE}, pixels) == {"patches", "last"}
