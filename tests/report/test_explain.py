"""The report lists everything large, taken or not, and counts it as often as it runs."""

import re
import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import pallas as pl

import te_plugin as te
from te_plugin.errors import FallbackWarning

from helpers import CURRENT, assert_identical, layers_of, normal

X, W = normal(0, 8, 32), normal(1, 32, 32)


def swapped(fn, config=CURRENT):
    return te.swap_function(fn, config)


def share(fn, *args):
    return te.explain(fn, *args).quantized_flops_share


def abstract(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def test_each_frozen_base_outside_the_parameters_is_listed_and_counted():
    def model(w, bases, x):
        return x @ w @ bases[0] @ bases[1] + (x[:, :1] @ x[:1, :1])

    assert share(swapped(model), W, [W, W], X) == 1
    report = te.explain(swapped(lambda w, x: model(w, [W, W], x)), W, X)
    assert [layer.path for layer in report.layers] == ["", "dense", "dense_2"]
    assert "among the parameters" in report.layers[1].reason
    assert report.quantized_flops_share == pytest.approx(1 / 3)


def copy_kernel(x, out):
    out[...] = x[...]


UNSEEN = {
    "kernel": lambda x: pl.pallas_call(copy_kernel, abstract(8, 32))(x),
    "foreign": lambda x: jax.ffi.ffi_call("theirs", abstract(8, 32))(x),
    "softmax": lambda x: jax.nn.log_softmax(jnp.tile(x, (1, 2**14))),
    "matmul": lambda x: jnp.einsum("bi,bij->bj", x, jnp.ones((8, 32, 32)) + x[..., None]),
    "hidden": jax.custom_batching.sequential_vmap(lambda x: x @ jnp.tile(x, (4, 1))),
}


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("kernel", "kernel"),
        ("foreign", "kernel"),
        ("softmax", "softmax"),
        ("matmul", "matmul"),
        ("hidden", "dense"),
    ],
)
def test_what_has_no_parameter_is_listed_with_a_repair(name, kind):
    _, layer = te.explain(swapped(lambda w, x: UNSEEN[name](x @ w)), W, X).layers
    assert (layer.kind, layer.backend) == (kind, "stock")
    assert "; " in layer.reason


def test_ordinary_primitives_are_no_kernels():
    def model(w, x):
        y, index = x @ w, jnp.arange(8)
        y = jnp.concatenate([y.at[index].add(y), jnp.stack([y, y]).sum(0), jnp.nextafter(y, y)])
        return (
            jnp.linalg.solve(w, y.T),
            lax.optimization_barrier((y, y)),
            jnp.fft.fft(y),
            jnp.hypot(y, y),
        )

    assert "kernel" not in {layer.kind for layer in te.explain(swapped(model), W, X).layers}


def test_our_own_marks_are_no_kernels():
    def model(w, x):
        return te.ops.activation(x @ w, "silu", linear=x @ w)

    assert "kernel" not in {layer.kind for layer in te.explain(swapped(model), W, X).layers}


def test_a_large_matmul_outside_the_swapped_call_is_listed_once_under_grad():
    body = swapped(lambda w, x: x @ w)

    def loss(w, head, x):
        return jnp.sin(body(w, x) @ head).sum()

    for fn in (loss, jax.grad(loss, (0, 1))):
        report = te.explain(fn, abstract(1024, 1024), abstract(1024, 3072), abstract(1024, 1024))
        assert ["outside every swapped call" in layer.reason for layer in report.layers] == [
            False,
            True,
        ]
        assert report.quantized_flops_share == pytest.approx(1 / 4)


REPEATED = {
    "scan": lambda f, x: lax.scan(lambda h, _: (f(h), None), x, length=3)[0],
    "scan of remat": lambda f, x: lax.scan(
        jax.checkpoint(lambda h, _: (jnp.sin(f(h)), None)), x, length=3
    )[0],
    "fori_loop": lambda f, x: lax.fori_loop(0, 3, lambda _, h: f(h), x),
    "vmap": lambda f, x: jax.vmap(f)(jnp.stack([x] * 3)).sum(0),
    "one jit, called again": lambda f, x: (g := jax.jit(f))(g(g(x))),
}


@pytest.mark.parametrize("name", REPEATED)
def test_the_share_counts_what_repeats_a_call(name):
    layer, head = swapped(lambda w, x: (x @ w, x + 1)), swapped(lambda w, x: x @ w, "BF16")

    def loss(w, x):
        return head(w, REPEATED[name](lambda h: sum(layer(w, h)), x)).sum()

    assert share(loss, W, X) == share(jax.grad(loss), W, X) == pytest.approx(0.75)


class Attentions(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(3):
            qkv = nn.Dense(3 * 32)(x).reshape(1, 8, 3, 1, 32)
            x = jax.nn.dot_product_attention(*jnp.unstack(qkv, axis=2)).reshape(x.shape)
        return x.sum()


CALLS = {
    "once": lambda f: f,
    "twice": lambda f: lambda p, x: f(p, x) + f(p, x + 1),
    "under grad and remat": lambda f: jax.grad(jax.checkpoint(f)),
    "in both branches": lambda f: lambda p, x: lax.cond(x[0, 0] > 0, f, lambda *a: -f(*a), p, x),
}


@pytest.mark.parametrize("name", CALLS)
def test_attentions_with_one_path_each_have_a_row(name):
    params = jax.eval_shape(Attentions().init, jax.random.key(0), X)
    layers = te.explain(CALLS[name](te.swap(Attentions(), CURRENT).apply), params, X).layers
    assert [layer.kind for layer in layers] == ["dense", "attention"] * 3
    assert {layer.path for layer in layers[1::2]} == {"attention"}


def rms(x, gain):
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * gain


def normed_pair(p, x):
    return (rms(x @ p["q"], p["gain"]) * rms(x @ p["k"], p["gain"])).sum()


def stacked(p, x):
    for i in range(3):
        x = jnp.sin(x @ p["stack"][i])
    return x.sum()


ALIKE = {
    "one gain": (normed_pair, {"gain": 2, "q": 1, "k": 1}),
    "a gradient inside": (jax.grad(jax.checkpoint(normed_pair)), {"gain": 2, "q": 1, "k": 1}),
    "both passes": (jax.value_and_grad(jax.checkpoint(normed_pair)), {"gain": 2, "q": 1, "k": 1}),
    "slices of one array": (stacked, {"stack": 3}),
    "each slice twice": (lambda p, x: stacked(p, x) + stacked(p, -x), {"stack": 3}),
    "one weight twice": (lambda p, x: jnp.sin(jnp.sin(x @ p["q"]) @ p["q"]).sum(), {"q": 1}),
}
PARAMS = {"q": W, "k": W, "gain": W[0], "stack": jnp.stack([W] * 3)}


@pytest.mark.parametrize("name", ALIKE)
def test_layers_are_counted_and_not_their_uses(name):
    model, counts = ALIKE[name]
    paths = [layer.path for layer in te.explain(swapped(model, "none"), PARAMS, X).layers]
    assert {path: paths.count(path) for path in counts} == counts


@pytest.mark.parametrize("name", ["one gain", "each slice twice"])
def test_the_summary_counts_alike(name, capsys, registries, monkeypatch):
    monkeypatch.setattr(jax, "clear_caches", lambda: None)
    model, counts = ALIKE[name]
    with te.install(CURRENT):
        jax.eval_shape(jax.grad(model), PARAMS, X)
    rows = re.findall(r"^(\d+) +(\w+)", capsys.readouterr().err, re.MULTILINE)
    assert {path: int(count) for count, path in rows} == counts


def warned(fn, *args):
    with warnings.catch_warnings(record=True) as caught, te.preview("h100"):
        warnings.simplefilter("always", FallbackWarning)
        jax.eval_shape(lambda *args: (fn(*args), fn(*args)), *args)
    return [str(warning.message) for warning in caught]


def test_the_warning_names_the_cause_that_costs_most(registries):
    def model(p, x):
        for name in "abc":
            x = x @ (p[name] * x.mean())
        return jnp.dot(x, p["largest"], precision="highest")

    params = {"a": W, "b": W, "c": W, "largest": jnp.tile(W, 2)}
    (message,) = warned(swapped(model), params, X)
    assert "'a': its weight depends on data" in message


def test_one_warning_when_most_is_left_alone(registries):
    def model(p, x):
        return x @ p["taken"] @ (p["left"] * x.mean()) @ (p["left"] * x.mean())

    params = {"taken": W, "left": W}
    (message,) = warned(swapped(model), params, X)
    assert "Only 33%" in message and "'left': its weight depends on data" in message
    assert not warned(swapped(model, "BF16"), params, X)
    assert not warned(swapped(lambda p, x: x @ p["taken"] @ (p["left"] * x.mean())), params, X)
    exempt = {"recipe": CURRENT, "rules": [{"match": "left", "recipe": "BF16"}]}
    assert not warned(
        swapped(lambda p, x: x @ p["taken"] @ p["left"] @ p["left"], exempt), params, X
    )


PICKS = {
    "top_k": lambda s, x: lax.top_k(jax.nn.softmax(s), 2)[1],
    "one-hot of argmax": lambda s, x: jax.nn.one_hot(s.argmax(-1), 32) * x,
    "argsort with a bias": lambda s, x: jnp.argsort(jax.nn.sigmoid(s) + x[0]),
    "noisy": lambda s, x: (s + jax.random.normal(jax.random.key(0), s.shape)).argmax(-1),
    "threshold": lambda s, x: jnp.where(s >= lax.top_k(s, 2)[0][:, -1:], s, 0),
    "in remat": lambda s, x: jax.checkpoint(lambda s: lax.top_k(s, 2))(s),
    "after remat": lambda s, x: jax.checkpoint(jnp.tanh)(s).argmax(-1),
}
NO_PICKS = {
    "accuracy": lambda s, x: (s.argmax(-1) == x[:, 0].astype(int)).mean(),
    "residual stream": lambda s, x: (x + s).argmax(-1),
    "softmax alone": lambda s, x: jax.nn.softmax(s),
}


@pytest.mark.parametrize("name", [*PICKS, *NO_PICKS])
def test_only_a_projection_that_picks_indices_is_a_router(name):
    def model(p, x):
        x = jnp.tanh(x @ p["before"])
        return (PICKS | NO_PICKS)[name](x @ p["scores"], x)

    params = {"before": W, "scores": W}
    layers = layers_of(swapped(model), params, X)
    assert ("it is a router" in layers["scores"].reason) == (name in PICKS)
    assert name == "argsort with a bias" or layers["before"].recipe == CURRENT
    named = {"recipe": CURRENT, "rules": [{"match": "scores", "recipe": CURRENT}]}
    assert layers_of(swapped(model, named), params, X)["scores"].recipe == CURRENT


@pytest.mark.parametrize("name", ["top_k", "threshold"])
def test_a_state_that_holds_a_router_keeps_its_tree(name):
    def step(config):
        model = swapped(
            lambda p, x: (x @ p["up"]).sum() + PICKS[name](x @ p["router"], x).sum(), config
        )
        return jax.grad(model)

    params = {"up": W, "router": W}
    quantizing = step(
        {"recipe": "DelayedScaling", "rules": [{"match": "router", "recipe": "DelayedScaling"}]}
    )
    _, stored = te.with_scales(quantizing)(te.init_scales(quantizing, params, X), params, X)
    leaving = step("DelayedScaling")
    assert jax.tree.structure(te.init_scales(leaving, params, X)) == jax.tree.structure(stored)
    _, after = jax.jit(te.with_scales(leaving))(stored, params, X)
    assert_identical(after["default"]["router"], stored["default"]["router"])
    assert after["default"]["up"]["input"]["amax_history"][-2] > 0


def test_a_state_that_lacks_a_scaled_weight_still_serves(registries):
    params = {"plain": W, "scaled": W}
    step = jax.grad(
        swapped(
            lambda p, x: jnp.sin(x @ (p["scaled"] * 0.1) + x @ p["plain"] / 9).sum(),
            "DelayedScaling",
        )
    )
    whole = te.init_scales(step, params, X)
    older = {"default": {"plain": whole["default"]["plain"]}}
    with pytest.warns(FallbackWarning, match="no entry for the layer 'scaled'"):
        grads, after = te.with_scales(step)(older, params, X)
    assert_identical(grads, te.with_scales(step)(whole, params, X)[0])
    assert jax.tree.structure(after) == jax.tree.structure(older)
