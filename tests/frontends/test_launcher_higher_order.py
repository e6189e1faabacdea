"""Under `te.install` a derivative of a gradient is the stock program's."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import te_plugin as te
from te_plugin.errors import UsageError

from helpers import CURRENT
from launched import DELAYED, MODES, PARAMS, X, assert_stock, loss

pytestmark = pytest.mark.usefixtures("keeps_compiled")


def pulled(params):
    value, pull_back = jax.vjp(loss, params)
    return value, pull_back(value)


def after_a_call(gradient):
    jitted = jax.jit(gradient)
    jitted(PARAMS)
    return jitted


PLACES = {
    "no jit": lambda gradient: gradient,
    "compiled": after_a_call,
    "scan": lambda gradient: lambda p: lax.scan(lambda *_: (0, gradient(p)), 0, length=2)[1],
    "remat": lambda gradient: jax.checkpoint(jax.jit(gradient)),
    "vmap": lambda gradient: lambda p: jax.vmap(jax.jit(gradient))({"w": jnp.stack([p["w"]] * 2)}),
}
DERIVATIVES = {
    "jvp": lambda fn: jax.jvp(fn, [PARAMS], [PARAMS]),
    "linearize": lambda fn: jax.linearize(fn, PARAMS)[1](PARAMS),
    "jacfwd": lambda fn: jax.jit(jax.jacfwd(fn))(PARAMS),
    "jacrev": lambda fn: jax.jit(jax.jacrev(fn))(PARAMS),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("derivative", DERIVATIVES)
@pytest.mark.sampled
def test_a_derivative_of_a_gradient_is_stock(derivative, place):
    def program():
        runs = []
        gradient = jax.value_and_grad(lambda params: runs.append(1) or loss(params))
        return DERIVATIVES[derivative](PLACES[place](gradient)), runs

    assert_stock(program, "differentiated again")


def test_a_derivative_of_a_pullback_under_delayed_scaling_is_stock():
    def program():
        return DERIVATIVES["jvp"](after_a_call(lambda params: pulled(params))), None

    assert_stock(program, "differentiated again", DELAYED)


def test_a_derivative_with_respect_to_what_the_loss_closes_over_prints_once():
    def program():
        prints = []

        def gradient(x):
            def printing(params):
                jax.jit(lambda x: jax.debug.callback(lambda _: prints.append(1), x))(x)
                return loss(params, x)

            return jax.grad(printing)(PARAMS)

        result = jax.jvp(jax.jit(gradient), [X], [X])
        jax.effects_barrier()
        return result, prints

    assert_stock(program, "differentiated again")


def test_a_second_derivative_stops_a_strict_run():
    strict = {"recipe": CURRENT, "backend": "reference", "fallback": "error"}
    with te.install(strict), pytest.raises(UsageError, match="differentiated again"):
        DERIVATIVES["jvp"](jax.jit(jax.grad(loss)))


@MODES
def test_a_gradient_of_a_gradient_is_stock(mode):
    def program():
        inner = mode(jax.grad(loss))
        return mode(jax.grad(lambda params: jnp.square(inner(params)["w"]).sum()))(PARAMS), None

    assert_stock(program, "differentiated again")


def test_the_transpose_of_a_pullback_is_stock():
    def program():
        _, pull_back = jax.vjp(lambda params: X @ params["w"], PARAMS)
        return jax.linear_transpose(pull_back, X)((PARAMS,)), None

    assert_stock(program, "differentiated again")
