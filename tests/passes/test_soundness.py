"""Programs on which a careless rewrite gives other values, gradients or types than stock."""

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax
from jax.experimental.ode import odeint
from jax.sharding import AxisType

import te_plugin as te

from eight_devices import needs_eight
from helpers import CURRENT, assert_close, layers_of, normal, with_gradients

FP8_NOISE = 0.15


def rms(x, epsilon=1e-6):
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + epsilon)


def assert_as_stock(model, *args, run=with_gradients):
    actual, expected = (run(fn, *args) for fn in (te.swap_function(model, CURRENT), model))
    assert_close(actual, expected, FP8_NOISE)
    assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, expected)


def forward(fn, *args):
    return jax.jit(fn)(*args)


def column_then_row(p, x):
    return x + lax.psum(jax.nn.gelu(rms(x) * p["g"] @ p["up"]) @ p["down"], "m")


def norm_is_read_again(p, x):
    h = rms(x) * p["g"]
    return h + lax.psum(h @ p["up"] @ p["down"], "m")


def sibling_is_replicated(p, x):
    h = rms(x) * p["g"]
    return h @ p["same"] + lax.psum(h @ p["up"] @ p["down"], "m")


@needs_eight
@pytest.mark.parametrize("model", [column_then_row, norm_is_read_again, sibling_is_replicated])
def test_tensor_parallelism_in_shard_map(model):
    mesh = jax.make_mesh((4,), ("m",), (AxisType.Auto,))
    specs = {"g": P(), "up": P(None, "m"), "down": P("m"), "same": P()}
    shapes = {"g": (16,), "up": (16, 64), "down": (64, 16), "same": (16, 16)}
    params = {name: normal(i, *shape, scale=0.2) for i, (name, shape) in enumerate(shapes.items())}

    def gradients(fn, *args):
        step = jax.grad(lambda p, x: jnp.square(fn(p, x)).mean() + p["same"].mean(), (0, 1))
        by_shard = jax.shard_map(step, mesh=mesh, in_specs=(specs, P()), out_specs=(specs, P()))
        return jax.jit(by_shard)(*args)

    assert_as_stock(model, params, normal(9, 8, 16), run=gradients)


@needs_eight
@pytest.mark.parametrize("through", ["the pass", "te.ops"])
def test_a_weight_whose_gradient_is_summed_later(through):
    def model(w, x, product=jnp.matmul):
        return product(x, jax.sharding.reshard(w, P(None, None, reduced={"data"})))

    def gradients(fn):
        return jax.jit(jax.grad(lambda w, x: jnp.square(fn(w, x)).mean(), (0, 1)))(w, x)

    swapped = te.swap_function(model, CURRENT)
    ours = swapped if through == "the pass" else lambda w, x: model(w, x, te.ops.dense)
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (AxisType.Explicit,))):
        w, x = jax.device_put((normal(0, 16, 32), normal(1, 32, 16)), (P(), P("data")))
        assert_close(gradients(ours), gradients(model), FP8_NOISE)
        assert "sum over devices" in layers_of(swapped, w, x)[""].reason


@pytest.mark.parametrize(
    "combine",
    [
        lambda a, b, x: a + b + x,
        lambda a, b, x: a + jnp.tanh(b) + x,
        lambda a, b, x: (b[0] + a) * x,
    ],
)
def test_two_products_of_one_learned_row(combine):
    def model(p, x):
        h = jnp.tanh(p["start"])
        return combine(h @ p["a"], h @ p["b"], x)

    params = {"a": normal(0, 16, 16) / 4, "b": normal(1, 16, 16) / 4, "start": normal(2, 1, 16)}
    assert_as_stock(model, params, normal(3, 4, 16))


@pytest.mark.parametrize(
    "gate",
    [
        lambda a, b: jax.nn.relu(a) * jnp.minimum(b, 7.0),
        lambda a, b: jax.nn.relu(a) * jnp.maximum(b, -7.0),
        lambda a, b: jnp.minimum(jax.nn.relu(a) * b, 40.0),
        lambda a, b: jax.nn.relu(a) * jnp.where(b > 7.0, 0.0, b),
    ],
)
def test_a_clamp_in_a_gated_activation_is_kept(gate):
    def model(p, x):
        return gate(x @ p[0], x @ p[1]) @ p[2]

    # Products of these are exact in FP8, so no element crosses a clamp by rounding.
    params = [jnp.eye(16), jnp.roll(jnp.eye(16), 1, 0), normal(2, 16, 16)]
    x = jnp.asarray([-28.0, -14, -3.5, 3.5, 14, 28])[jnp.argsort(normal(3, 32, 16)) % 6]
    assert_as_stock(model, params, x)


@pytest.mark.parametrize("epsilon", [1e-30, 1e-12])
def test_a_tiny_epsilon_keeps_a_row_of_zeros_finite(epsilon):
    params, x = {"g": jnp.ones(16), "w": normal(0, 16, 16)}, normal(1, 8, 16).at[3].set(0)
    assert_as_stock(lambda p, x: rms(x, epsilon) * p["g"] @ p["w"], params, x, run=forward)


def test_an_expert_picked_by_a_projection_of_the_same_input():
    def model(p, x):
        return x @ p["experts"][jnp.argmax(x @ p["router"])]

    params = {"router": jnp.eye(16, 4), "experts": normal(0, 4, 16, 16)}
    config = {"recipe": CURRENT, "rules": [{"match": "router", "recipe": CURRENT}]}
    x = normal(1, 16).at[2].set(5.0)
    assert_close(te.swap_function(model, config)(params, x), model(params, x), FP8_NOISE)


@pytest.mark.parametrize("recipe", [CURRENT, "DelayedScaling"])
def test_vmap_of_a_while_loop(recipe):
    def one(w, x):
        def step(carry):
            return carry[0] + 1, jnp.tanh(carry[1] @ w)

        return lax.while_loop(lambda carry: carry[0] < 1 + (x[0] > 0), step, (0, x))[1]

    model, w, x = jax.vmap(one, (None, 0)), normal(0, 16, 16, scale=0.25), normal(1, 4, 16)
    swapped = te.swap_function(model, recipe)
    actual, _ = te.with_scales(swapped)(te.init_scales(swapped, w, x), w, x)
    assert_close(actual, model(w, x), FP8_NOISE)


def test_a_custom_rule_gets_its_constants_as_jax_arrays():
    def model(p, x):
        times, loosely = jnp.array([0.0, 1.0]), {"rtol": 1e-3, "atol": 1e-3}
        return odeint(lambda y, _, w: jnp.tanh(y @ w), x @ p[1], times, p[0], **loosely)[-1]

    assert_as_stock(model, [normal(i, 16, 16, scale=0.25) for i in range(2)], normal(2, 4, 16))


@pytest.mark.parametrize("frozen", ["input", "weights"])
def test_one_traced_layer_that_is_differentiated_in_two_ways(frozen):
    def twice(fn, params, x):
        layer = jax.jit(fn)

        def loss(params, x):
            stopped = [
                lax.stop_gradient(a) if name == frozen else a
                for name, a in (("weights", params), ("input", x))
            ]
            return jnp.sin(layer(params, layer(*stopped)) + layer(*stopped)).sum()

        return jax.jit(jax.grad(loss, (0, 1) if frozen == "weights" else 0))(params, x)

    params = [normal(0, 16, 32) / 4, normal(1, 32, 16) / 16]
    assert_as_stock(lambda p, x: jax.nn.gelu(x @ p[0]) @ p[1], params, normal(2, 8, 16), run=twice)
