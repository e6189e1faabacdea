"""A rule or a registered layer that can have no effect never passes silently."""

import warnings

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn

import te_plugin as te
from te_plugin.errors import FallbackWarning, UsageError

from helpers import CURRENT, nnx_or_skip

X, KEY = jnp.ones((8, 16)), jax.random.key(0)


def said(run):
    with warnings.catch_warnings(record=True) as caught, te.preview("h100"):
        warnings.simplefilter("always", FallbackWarning)
        jax.eval_shape(run)
    return [str(each.message) for each in caught if "no effect" in str(each.message)]


class Block(nn.Module):
    norm: type = nn.LayerNorm
    dense: type = nn.Dense

    @nn.compact
    def __call__(self, x):
        return self.dense(16, name="down")(self.dense(16, name="up")(self.norm(name="norm")(x)))


class Outer(nn.Module):
    make: object

    @nn.compact
    def __call__(self, x):
        return self.make(name="block")(x)


def applied(stock, model=None):
    return (model or stock).apply(stock.init(KEY, X), X)


def on_nnx(config):
    nnx = nnx_or_skip()

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.norm = nnx.LayerNorm(16, rngs=rngs)
            self.up, self.down = nnx.Linear(16, 16, rngs=rngs), nnx.Linear(16, 16, rngs=rngs)

        def __call__(self, x):
            return nnx.remat(lambda m, x: m.down(m.up(m.norm(x))))(self, x)

    return te.swap(Model(nnx.Rngs(0)), config)(X)


def under_autocast(wrap):
    def run(config):
        model = Outer(lambda name: wrap(Block)(te.flax.LayerNorm, te.flax.DenseGeneral, name=name))
        variables = model.init(KEY, X)
        with te.autocast(True, config):
            return model.apply(variables, X)

    return run


FRONT_ENDS = {
    "linen": lambda config: applied(Block(), te.swap(Block(), config)),
    "linen, remat": lambda c: applied(Outer(nn.remat(Block)), te.swap(Outer(nn.remat(Block)), c)),
    "linen, bound": lambda c: te.swap(Block(), c).bind(Block().init(KEY, X))(X),
    "nnx, remat": on_nnx,
    "function": lambda c: te.swap_function(Block().apply, c)(Block().init(KEY, X), X),
    "autocast": under_autocast(lambda cls: cls),
    "autocast, remat": under_autocast(nn.remat),
}


def config(*rules):
    return {"recipe": "BF16", "rules": [{"match": match, "recipe": CURRENT} for match in rules]}


@pytest.mark.parametrize("front_end", FRONT_ENDS)
@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        (("up", "down"), None),
        (("up", "norm"), "'norm' has no effect: it matches only"),
        (("up|down", "down"), "an earlier rule"),
    ],
)
def test_rules(front_end, rules, cause):
    messages = said(lambda: FRONT_ENDS[front_end](config(*rules)))
    assert [cause in message for message in messages] == ([True] if cause else [])


@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_a_rule_that_matches_nothing(front_end):
    def run():
        return FRONT_ENDS[front_end](config("dawn"))

    if front_end == "autocast, remat":
        assert ["it matches no layer" in message for message in said(run)] == [True]
    else:
        with pytest.raises(ValueError, match="matches no layer"):
            jax.eval_shape(run)


def test_a_rule_for_a_stock_layer_under_autocast():
    model = Block(lambda name: te.flax.DenseGeneral(16, name=name))
    variables = model.init(KEY, X)

    def run():
        with te.autocast(True, config("up")):
            return model.apply(variables, X)

    assert len(said(run)) == 1


@pytest.mark.parametrize(("rule", "count"), [("down", 0), ("dawn", 2)])
def test_rules_of_a_dot_general_class(rule, count):
    wrapper = te.flax.make_dot_general_cls(config(rule))
    model = Block(dense=lambda *args, **kwargs: nn.Dense(*args, dot_general_cls=wrapper, **kwargs))
    assert len(said(lambda: applied(model))) == count


def test_a_call_that_runs_a_part_of_the_model_says_nothing_of_the_rest():
    swapped = te.swap_function(lambda p, x: x @ p["up"], config("down"))
    assert not said(lambda: swapped({"up": X.T, "down": X}, X))


def test_a_rule_cannot_reach_into_a_custom_rule():
    product = jax.custom_jvp(jnp.matmul)
    product.defjvps(None, None)
    swapped = te.swap_function(lambda p, x: product(x, p["up"]), config("up"))
    assert len(said(lambda: swapped({"up": X.T}, X))) == 1


class Opaque(nn.Module):
    @nn.compact
    def __call__(self, x):
        return jnp.sin(x @ self.param("w", nn.initializers.ones, (16, 16)))


class Overriding(Opaque):
    def __call__(self, x):
        return 2 * super().__call__(x)


@pytest.mark.parametrize(
    ("cls", "swap", "replaced"),
    [
        (Opaque, lambda model: te.swap(model, CURRENT).apply, True),
        (nn.remat(Opaque), lambda model: te.swap(model, CURRENT).apply, True),
        (Opaque, lambda model: te.swap_function(model.apply, CURRENT), False),
        (nn.remat(Opaque), lambda model: te.swap_function(model.apply, CURRENT), False),
        (Overriding, lambda model: te.swap(model, CURRENT).apply, False),
    ],
)
def test_a_registered_layer_runs_or_warns(registries, cls, swap, replaced):
    calls, model = [], Outer(cls)
    te.register_layer(Opaque, lambda module, x: calls.append(x) or x)
    variables = model.init(KEY, X)
    assert len(said(lambda: swap(model)(variables, X))) == (not replaced)
    assert bool(calls) == replaced


def test_registering_what_is_no_module(registries):
    with pytest.warns(FallbackWarning, match="will never run"):
        te.register_layer(dict, lambda module, x: x)


def strict(config):
    return {**config, "backend": "reference", "fallback": "error"}


@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_a_rule_with_no_effect_stops_a_strict_run(front_end):
    jax.eval_shape(lambda: FRONT_ENDS[front_end](strict(config("up"))))
    with pytest.raises(UsageError, match="'norm' has no effect.*fallback=warn"):
        jax.eval_shape(lambda: FRONT_ENDS[front_end](strict(config("up", "norm"))))


def test_a_rule_for_a_model_that_cannot_be_traced_stops_a_strict_run():
    class Branching(Opaque):
        def __call__(self, x):
            y = super().__call__(x)
            return y if y.sum() > 0 else -y

    with pytest.raises(UsageError, match="rules cannot reach"):
        applied(Outer(Branching), te.swap(Outer(Branching), strict(config("block"))))


def launched(model, config):
    def run(variables, x):
        with te.install(config):
            return jax.grad(lambda variables: model.apply(variables, x).sum())(variables)

    return run


@pytest.mark.parametrize(
    ("cls", "swap"),
    [
        (Opaque, lambda model, config: te.swap_function(model.apply, config)),
        (Opaque, launched),
        (Overriding, lambda model, config: te.swap(model, config).apply),
    ],
)
def test_a_registered_layer_with_no_effect_stops_a_strict_run(registries, monkeypatch, cls, swap):
    monkeypatch.setattr(jax, "clear_caches", lambda: None)
    te.register_layer(Opaque, lambda module, x: x)
    model = Outer(cls)
    with pytest.raises(UsageError, match="registered for Opaque has no effect"):
        swap(model, strict(config()))(model.init(KEY, X), X)


def test_a_layer_that_can_never_run_stops_a_strict_run(registries):
    te.register_layer(dict, lambda module, x: x)
    with pytest.raises(UsageError, match="no __call__"):
        applied(Block(), te.swap(Block(), strict(config())))
