import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen as nn
from jax import lax

import te_plugin as te
from te_plugin.runtime.probes import posing_as

import oracle
from helpers import CURRENT, assert_close, assert_identical, cuda_calls, init, normal, pulled_back
from machines import H100

PARAMS = {"layer": {"kernel": jnp.eye(16) * 0.5}}
UNIT = jnp.linspace(-0.3, 1, 64).reshape(4, 16)


def config(backend="auto", **fields):
    return {"recipe": te.recipe.DelayedScaling(amax_history_len=3, **fields), "backend": backend}


def linear(backend="auto", **fields):
    return te.swap_function(
        lambda params, x: x @ params["layer"]["kernel"], config(backend, **fields)
    )


def loss_of(apply):
    """Its cotangent is x, so the input and the gradient have the same amax."""
    return lambda params, x: jnp.vdot(apply(params, x), lax.stop_gradient(x))


def run(step, *batches, params=PARAMS):
    scales, scaled = te.init_scales(step, params, batches[0]), jax.jit(te.with_scales(step))
    for batch in batches:
        result, scales = scaled(scales, params, batch)
    return result, scales


def history(scales, operand="input", path="layer"):
    return scales["default"][path][operand]["amax_history"].tolist()


@pytest.mark.parametrize("checked", [True, False])
def test_the_vectors_of_the_definition(backend, checked):
    step = linear(backend, checked=checked)
    scales, scaled = te.init_scales(step, PARAMS, UNIT), jax.jit(te.with_scales(step))
    for amax, used, after in [
        (2, 224, [0, 0, 2]),
        (8, 224, [0, 2, 8]),
        (1, 56, [0, 8, 1]),
        (1, 56, [0, 1, 1]),
        (1, 56, [0, 1, 1]),
        (0, 448, [0, 1, 0]),
    ]:
        assert scales["default"]["layer"]["input"]["scale"] == (0 if amax == 2 else used)
        y, scales = scaled(scales, PARAMS, UNIT * amax)
        # The stored scale would clip this step.
        used = 56 if checked and amax == 8 else used
        expected = oracle.cast(UNIT * amax, used, oracle.E4M3).astype(np.float32) / used * 0.5
        np.testing.assert_allclose(y, expected, rtol=1e-6)
        assert history(scales) == after


@pytest.mark.parametrize(
    ("fields", "forward", "backward"),
    [
        ({}, 56, 7168),
        ({"margin": 1}, 28, 3584),
        ({"amax_compute_algo": "most_recent"}, 224, 28672),
        ({"fp8_format": "E4M3"}, 56, 56),
    ],
)
def test_every_field_changes_the_scales(fields, forward, backward):
    _, scales = run(jax.grad(loss_of(linear(**fields))), UNIT * 8, UNIT * 2)
    state = scales["default"]["layer"]
    assert (state["input"]["scale"], state["grad"]["scale"]) == (forward, backward)


def total(trees):
    return jax.tree.map(lambda *leaves: sum(leaves), *trees)


def by_while(grad, params, xs):
    def body(carry):
        return carry[0] + 1, total([carry[1], grad(params, xs[carry[0]])])

    return lax.while_loop(
        lambda c: c[0] < len(xs), body, (0, jax.tree.map(jnp.zeros_like, params))
    )[1]


def by_cond(grad, params, xs):
    def one(x):
        return lax.cond(x.max() > 50, grad, lambda p, x: grad(p, -x), params, x)

    return lax.map(one, xs)


MICROBATCHING = {
    "loop": lambda loss, p, xs: total([jax.grad(loss)(p, x) for x in xs]),
    "shared layer": lambda loss, p, xs: jax.grad(lambda p: sum(loss(p, x) for x in xs))(p),
    "scan of grad": lambda loss, p, xs: lax.map(functools.partial(jax.grad(loss), p), xs),
    "grad of scan": lambda loss, p, xs: jax.grad(lambda p: lax.map(lambda x: loss(p, x), xs).sum())(
        p
    ),
    "while": lambda loss, p, xs: by_while(jax.grad(loss), p, xs),
    "cond": lambda loss, p, xs: by_cond(jax.grad(loss), p, xs),
    "vmap": lambda loss, p, xs: jax.vmap(jax.grad(loss), (None, 0))(p, xs),
    "inner jit": lambda loss, p, xs: total([jax.jit(jax.grad(jax.jit(loss)))(p, x) for x in xs]),
    "remat": lambda loss, p, xs: total([jax.grad(jax.checkpoint(loss))(p, x) for x in xs]),
}


@pytest.mark.parametrize("how", MICROBATCHING)
def test_microbatches_record_their_maximum_once(how, backend):
    xs = UNIT * jnp.float32([1, 100, 1, 1])[:, None, None]
    result, scales = run(functools.partial(MICROBATCHING[how], loss_of(linear(backend))), xs, xs)
    assert history(scales) == history(scales, "grad") == [0, 100, 100]
    assert history(scales, "kernel") == [0, 0.5, 0.5]
    stock = MICROBATCHING[how](loss_of(lambda p, x: x @ p["layer"]["kernel"]), PARAMS, xs)
    assert_close(result, stock, 0.1)


@pytest.mark.parametrize("remat", [False, True])
def test_scanned_layers_each_keep_their_own_and_equal_the_unrolled_model(remat, backend):
    def layer(x, w):
        return x @ w, None

    body = jax.checkpoint(layer) if remat else layer
    stacked = {
        "layer": {"kernel": jnp.eye(16) * jnp.float32([[2, 4, 1], [8, 0.5, 1]])[..., None, None]}
    }

    def nested(params, x):
        return lax.scan(
            lambda x, ws: lax.scan(body, x, ws, reverse=True), x, params["layer"]["kernel"]
        )[0]

    def unrolled(params, x):
        for i, j in [(i, j) for i in range(2) for j in (2, 1, 0)]:
            x = x @ params[f"{i}{j}"]
        return x

    flat = {f"{i}{j}": stacked["layer"]["kernel"][i, j] for i, j in np.ndindex(2, 3)}
    (result, scales), (expected, by_layer) = (
        run(pulled_back(te.swap_function(fn, config(backend))), UNIT, 2 * UNIT, params=params)
        for fn, params in ((nested, stacked), (unrolled, flat))
    )
    assert np.array(history(scales, "kernel"))[..., -1].tolist() == [[2, 4, 1], [8, 0.5, 1]]
    for i, j in np.ndindex(2, 3):
        own = jax.tree.map(lambda x: np.asarray(x)[i, j], scales["default"]["layer"])  # noqa: B023
        assert_close(own, by_layer["default"][f"{i}{j}"], 1e-6)
    assert_close((result[0], result[1][1]), (expected[0], expected[1][1]), 1e-6)


def test_remat_still_recomputes_and_changes_nothing():
    def step(wrap):
        return jax.grad(wrap(lambda p, x: jnp.sin(linear()(p, x)).sum()))

    assert_identical(run(step(jax.checkpoint), UNIT, UNIT), run(step(lambda f: f), UNIT, UNIT))
    with_remat = step(jax.checkpoint)
    program = jax.make_jaxpr(te.with_scales(with_remat))(
        te.init_scales(with_remat, PARAMS, UNIT), PARAMS, UNIT
    )
    assert "differentiated=True" in str(program)


def test_a_scan_under_remat_keeps_the_scales_of_a_weight_that_its_steps_share():
    def step(wrap):
        def loss(params, x):
            layer = wrap(lambda row: jnp.sin(linear()(params, row)))
            return lax.map(layer, x.reshape(2, 2, 16)).sum()

        return jax.grad(wrap(loss))

    actual, desired = (run(step(wrap), UNIT, 2 * UNIT) for wrap in (jax.checkpoint, lambda f: f))
    assert_close(actual, desired, 1e-6)


def test_the_optimizer_never_sees_the_scales():
    optimizer = optax.MultiSteps(
        optax.chain(optax.clip_by_global_norm(1e-3), optax.adamw(0.1, weight_decay=1)), 2
    )
    loss = loss_of(linear())

    def step(params, state, x):
        updates, state = optimizer.update(jax.grad(loss)(params, x), state, params)
        return optax.apply_updates(params, updates), state

    carry = PARAMS, optimizer.init(PARAMS)
    scales, scaled = te.init_scales(step, *carry, UNIT), jax.jit(te.with_scales(step))
    for amax in (100, 1):
        carry, scales = scaled(scales, *carry, UNIT * amax)
    assert history(scales, "grad") == [0, 100, 1]
    assert jax.tree.structure(carry[0]) == jax.tree.structure(PARAMS)
    assert carry[0]["layer"]["kernel"][0, 0] < 0.4


@pytest.mark.parametrize("bad", [np.inf, np.nan, 1000.0])
def test_a_bad_step_is_visible_and_the_next_recovers(bad, backend):
    step, spiked = pulled_back(linear(backend)), UNIT.at[0, 0].set(bad)
    result, scales = run(step, UNIT, spiked)
    assert np.isfinite(result[0]).all() == np.isfinite(bad)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(scales))
    assert_close(run(step, UNIT, spiked, UNIT)[0], run(step, UNIT)[0], 0.06)


def test_without_the_state_forward_calls_use_current_scaling_and_gradients_raise():
    current = te.swap_function(lambda p, x: x @ p["layer"]["kernel"], CURRENT)
    for wrap in (jax.jit, lambda f: f):
        assert_identical(wrap(linear())(PARAMS, UNIT * 7), wrap(current)(PARAMS, UNIT * 7))
        with pytest.raises(ValueError, match=r"te.with_scales\(step\)"):
            wrap(jax.grad(loss_of(linear())))(PARAMS, UNIT)


def test_a_cached_trace_serves_calls_with_and_without_the_state():
    apply = jax.jit(linear(checked=False))
    alone = apply(PARAMS, UNIT * 8)
    assert run(apply, UNIT, UNIT * 8)[0].max() == pytest.approx(0.5)
    assert apply(PARAMS, UNIT * 8).max() == alone.max() == pytest.approx(4)


def test_an_evaluation_step_keeps_the_entries_it_does_not_use():
    apply = linear()
    _, scales = run(jax.grad(loss_of(apply)), UNIT)
    _, after = te.with_scales(apply)(scales, PARAMS, UNIT * 2)
    assert (history(after), history(after, "grad")) == ([0, 1, 2], [0, 0, 1])


def test_two_models_need_names():
    def step(name):
        student, teacher = (
            te.swap(nn.Dense(16), config()),
            te.swap(nn.Dense(16), config(), name=name),
        )
        return lambda v, x: student.apply(v, x) + teacher.apply(v, 4 * x)

    variables = init(nn.Dense(16), UNIT)
    with pytest.raises(ValueError, match="name='teacher'"):
        te.init_scales(step(None), variables, UNIT)
    _, scales = run(step("teacher"), UNIT, params=variables)
    assert {name: state["."]["input"]["scale"] for name, state in scales.items()} == {
        "default": 448,
        "teacher": 112,
    }


def test_state_that_does_not_fit_is_refused():
    scales = te.init_scales(linear(), PARAMS, UNIT)
    longer = te.swap_function(lambda p, x: x @ p["layer"]["kernel"], "DelayedScaling")
    for step, state, message in [
        (jax.grad(loss_of(linear())), scales, r"no entry \('default', 'layer', 'grad'\)"),
        (longer, scales, r"float32\[3\], and this step needs float32\[1024\]"),
        (longer, UNIT, "first argument must be the scales"),
    ]:
        with pytest.raises(ValueError, match=message):
            te.with_scales(step)(state, PARAMS, UNIT)
    with pytest.raises(TypeError, match="inside te.with_scales"):
        jax.grad(lambda p: te.with_scales(linear())(scales, p, UNIT)[0].sum())(PARAMS)


def test_a_stateless_recipe_has_no_state():
    step = te.swap_function(lambda p, x, *, factor: x @ p["layer"]["kernel"] * len(factor), CURRENT)
    assert te.init_scales(step, PARAMS, UNIT, factor="ab") == {}
    expected = step(PARAMS, UNIT, factor="ab"), {}
    assert_identical(te.with_scales(step)({}, PARAMS, UNIT, factor="ab"), expected)


def test_the_state_goes_through_a_checkpoint(tmp_path):
    model = te.swap(nn.Sequential([nn.Sequential([nn.Dense(16)])]), config())
    step, variables = pulled_back(model.apply), init(model, UNIT)
    _, scales = run(step, UNIT, params=variables)
    assert list(scales["default"]) == ["layers_0/layers_0"]
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "scales", scales)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "scales", te.init_scales(step, variables, UNIT))
    assert_identical(restored, scales)


def test_all_scales_are_read_in_two_kernels_and_updated_in_two():
    model = te.swap(nn.Sequential([nn.Dense(16) for _ in range(9)]), config())
    step, variables = pulled_back(model.apply), jax.eval_shape(model.init, jax.random.key(0), UNIT)
    with posing_as(H100):
        calls = cuda_calls(
            te.with_scales(step), te.init_scales(step, variables, UNIT), variables, UNIT
        )
    assert (calls.count("te_cast"), calls.count("te_pack"), calls.count("te_unpack")) == (27, 2, 2)


def test_ops_dense_keeps_scales_under_its_name():
    def step(params, x):
        return te.ops.dense(x, params["layer"]["kernel"], recipe=config()["recipe"], name="layer")

    assert history(run(step, normal(0, 4, 16).at[0, 0].set(9))[1]) == [0, 0, 9]


def test_layers_that_a_step_skips_keep_their_state():
    def layers(params, x, run):
        def body(x, sliced):
            return lax.cond(sliced[1], lambda: x @ sliced[0], lambda: x), None

        return lax.scan(body, x, (params["w"], run))[0].sum()

    step = jax.grad(te.swap_function(layers, te.recipe.DelayedScaling(amax_history_len=4)))
    args, run = ({"w": normal(0, 2, 16, 16)}, normal(1, 8, 16)), jax.jit(te.with_scales(step))
    _, first = run(te.init_scales(step, *args, np.ones(2, bool)), *args, np.ones(2, bool))
    _, second = run(first, *args, np.array([True, False]))
    for operand, state in second["default"]["."].items():
        before, after = (
            np.asarray(s["amax_history"]) for s in (first["default"]["."][operand], state)
        )
        assert (after[1] == before[1]).all() and after[0, 2] == before[0, 3] > 0


def test_jit_finds_the_scales_by_their_name():
    step = jax.jit(te.with_scales(lambda x: 2 * x), donate_argnames="scales")
    scales = {"default": {"unused": {"input": {"scale": jnp.ones(())}}}}
    (given, x), _ = step.lower(scales, jnp.ones(3)).args_info
    assert [leaf.donated for leaf in jax.tree.leaves((given, x))] == [True, False]
