"""The rewriting of a step's loops. Each test compares it with the same step as it was traced."""

import contextlib
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.extend.core import jaxprs_in_params

import te_plugin as te
from te_plugin.errors import FallbackWarning, UsageError
from te_plugin.frontends.launcher import lowering
from te_plugin.runtime import private
from te_plugin.step import hoisting, rewrite, scales, stacks

from helpers import CURRENT, assert_close, assert_identical, normal

DELAYED = te.recipe.DelayedScaling(amax_history_len=3)
WIDTH, HIDDEN, TOKENS, LAYERS = 32, 64, 16, 3
MLP = {"up": normal(0, WIDTH, HIDDEN) / 6, "down": normal(1, HIDDEN, WIDTH) / 8}
STACKED = {"up": normal(2, LAYERS, WIDTH, HIDDEN) / 6, "down": normal(3, LAYERS, HIDDEN, WIDTH) / 8}
BATCHES = normal(4, 2, TOKENS, WIDTH)


def mlp(p, x):
    return x + jax.nn.gelu(x @ p["up"].astype(x.dtype)) @ p["down"].astype(x.dtype)


def layers(p, x, wrap=lambda fn: fn, **options):
    return lax.scan(lambda x, w: (wrap(mlp)(w, x), None), x, p, **options)[0]


def swapped(model, recipe=CURRENT, backend="reference"):
    return te.swap_function(model, {"recipe": recipe, "backend": backend})


def gradient_of(model, *how):
    apply = swapped(model, *how)
    return jax.grad(lambda p, x: jnp.vdot(apply(p, x), jnp.cos(x)).astype(jnp.float32))


def accumulating(gradient, add=jnp.add):
    def step(p, batches):
        return lax.scan(lambda t, x: (jax.tree.map(add, t, gradient(p, x)), None), p, batches)[0]

    return step


def equations(jaxpr, loops=0):
    for eqn in jaxpr.eqns:
        yield eqn, loops
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner, loops + (eqn.primitive.name in ("scan", "while")))


def weight_casts(jaxpr):
    """For each, how many loops it is in."""
    return [
        loops
        for eqn, loops in equations(jaxpr)
        if eqn.params.get("name") == "cast"
        and any(x.aval.shape in [(WIDTH, HIDDEN), (HIDDEN, WIDTH)] for x in eqn.invars)
    ]


def sums_in_gemms(jaxpr):
    """An FP8 GEMM reads two tensors and their scales. These read a total too."""
    gemms = [eqn for eqn, _ in equations(jaxpr) if eqn.params.get("name") == "gemm"]
    return sum(
        eqn.outvars[0].aval.size == WIDTH * HIDDEN
        and any(x.aval == eqn.outvars[0].aval for x in eqn.invars)
        for eqn in gemms
    )


@pytest.fixture(autouse=True)
def on_one_device_and_with_no_fallback(monkeypatch):
    monkeypatch.setattr(rewrite, "_has_one_device", lambda: True)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Rewriting a loop")
        yield


@contextlib.contextmanager
def as_traced():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scales, "with_loops_rewritten", lambda fn, _: fn())
        yield


def compared(step, *args, within=2e-6):
    """The rewritten program, once two steps of it have given the results and scales of `step`."""

    def run():
        state, scaled = te.init_scales(step, *args), jax.jit(te.with_scales(step))
        program = scaled.trace(state, *args).jaxpr.jaxpr
        return program, scaled(scaled(state, *args)[1], *args)

    program, got = run()
    with as_traced():
        _, want = run()
    assert all(np.any(x) for x in jax.tree.leaves(want[0]))
    assert_close(got[0], want[0], within)
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=within), got[1], want[1])
    return program


@pytest.mark.parametrize(
    "recipe",
    [
        CURRENT,
        DELAYED,
        pytest.param("Float8BlockScaling", marks=pytest.mark.slow),
        pytest.param("Float8RowwiseScaling", marks=pytest.mark.slow),
        pytest.param("NVFP4BlockScaling", marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_microbatches_share_their_casts_and_sum_in_their_gemms(recipe, backend):
    warnings.filterwarnings("ignore", ".* cannot run natively")
    program = compared(accumulating(gradient_of(mlp, recipe, backend)), MLP, BATCHES)
    assert weight_casts(program) == [0, 0] and sums_in_gemms(program) == 2


@jax.custom_vjp
def behind_a_rule(p, x):
    return swapped(mlp)(p, x)


behind_a_rule.defvjp(lambda p, x: jax.vjp(swapped(mlp), p, x), lambda back, dy: back(dy))


@pytest.mark.sampled
@pytest.mark.parametrize(
    "apply", [jax.checkpoint(swapped(mlp)), jax.jit(swapped(mlp)), behind_a_rule]
)
def test_casts_come_out_of_calls(apply):
    gradient = jax.jit(jax.grad(lambda p, x: jnp.square(apply(p, x)).sum()))
    program = compared(accumulating(gradient), MLP, BATCHES)
    assert set(weight_casts(program)) == {0} and sums_in_gemms(program) == 2


def test_a_recomputation_keeps_its_barrier():
    gradient = jax.grad(lambda p, x: jnp.square(jax.checkpoint(swapped(mlp))(p, x)).sum())
    program = jax.make_jaxpr(te.with_scales(accumulating(gradient)))({}, MLP, BATCHES).jaxpr
    barriers = [e for e, _ in equations(program) if e.primitive.name == "optimization_barrier"]
    inputs = [[x.aval.shape for x in eqn.invars] for eqn in barriers]
    assert [(TOKENS, WIDTH)] * 2 in inputs


DECODERS = {
    "while": lambda f, p, x, n: lax.while_loop(
        lambda c: c[0] < n, lambda c: (c[0] + 1, f(p, c[1])), (0, x)
    )[1],
    "fori": lambda f, p, x, n: lax.fori_loop(0, 2, lambda _, x: f(p, x), x),
    "carried": lambda f, p, x, n: lax.fori_loop(0, n, lambda _, c: (c[0], f(*c)), (p, x))[1],
    "in a branch": lambda f, p, x, n: lax.cond(
        n > 0, lambda: lax.fori_loop(0, n, lambda _, x: f(p, x), x), lambda: x
    ),
}


@pytest.mark.sampled
@pytest.mark.parametrize("decode", DECODERS.values(), ids=DECODERS)
def test_decoding_casts_once(decode):
    step = functools.partial(decode, swapped(mlp, DELAYED))
    assert weight_casts(compared(step, MLP, BATCHES[0], 2)) == [0, 0]


def test_a_loop_of_no_steps_records_no_amax():
    step = functools.partial(DECODERS["while"], swapped(mlp, DELAYED))
    state = te.init_scales(step, MLP, BATCHES[0], 0)
    assert_identical(jax.jit(te.with_scales(step))(state, MLP, BATCHES[0], 0), (BATCHES[0], state))


def test_a_weight_that_the_loop_changes_is_cast_in_each_step():
    def train(p, batches):
        descend = lambda p, x: jax.tree.map(lambda w, g: w - g / 64, p, gradient_of(mlp)(p, x))  # noqa: E731
        return lax.scan(lambda p, x: (descend(p, x), None), p, batches)[0]

    program = compared(train, MLP, BATCHES)
    assert weight_casts(program) == [1, 1] and sums_in_gemms(program) == 0


def test_casts_that_need_too_much_memory_stay_in_the_loop(monkeypatch):
    monkeypatch.setattr(hoisting, "MOST_BYTES", 2 * WIDTH * HIDDEN)
    step = te.with_scales(accumulating(gradient_of(mlp)))
    assert weight_casts(jax.make_jaxpr(step)({}, MLP, BATCHES).jaxpr) == [1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("gathered", [False, True])
def test_on_a_mesh_only_a_shard_of_a_weight_is_kept(gathered):
    if jax.device_count() < 2:
        pytest.skip("It needs two devices.")
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    whole = functools.partial(lax.with_sharding_constraint, shardings=jax.P())
    gradient = gradient_of(mlp)
    step = accumulating(lambda p, x: gradient(whole(p) if gathered else p, x))
    with jax.set_mesh(mesh):
        p, batches = (
            jax.device_put(MLP, jax.P("data")),
            jax.device_put(BATCHES, jax.P(None, "data")),
        )
        program = compared(step, p, batches)
    assert weight_casts(program) == [int(gathered)] * 2 and sums_in_gemms(program) == 0


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("add", "moved"),
    [
        (lambda t, g: t + g / 3, 2),
        (lambda t, g: 0.3 * g + t, 2),
        (optax.tree.add, 2),
        (lambda t, g: t / 2 + g, 0),
        (lambda t, g: t + g + g.max(), 0),
        (lambda t, g: t + 1 / (g * g + 2), 0),
        (lambda t, g: t + (g + 1), 0),
        (lambda t, g: t + g.T.reshape(g.shape), 0),
        (lambda t, g: t + lax.reshape(g, g.shape, (1, 0)), 0),
        (lambda t, g: t + g.astype(jnp.bfloat16), 0),
        (lambda t, g: (t + g) * t.max(), 0),
    ],
)
def test_only_a_plain_sum_goes_into_the_gemm(add, moved):
    assert sums_in_gemms(compared(accumulating(gradient_of(mlp), add), MLP, BATCHES)) == moved


def test_a_gradient_that_is_rounded_to_bfloat16_is_added_afterwards():
    p, batches = jax.tree.map(lambda x: x.astype(jnp.bfloat16), (MLP, BATCHES))
    step = te.with_scales(accumulating(gradient_of(mlp)))
    assert sums_in_gemms(jax.make_jaxpr(step)({}, p, batches).jaxpr) == 0


@pytest.fixture
def stacks_as_on_a_gpu(monkeypatch, backend):
    """Plain matmuls stand in for kernels, and bare memory is full of NaN."""
    if backend == "reference":
        kernels = "dot_general", "tanh"
        monkeypatch.setattr(stacks, "is_kernel", lambda eqn: eqn.primitive.name in kernels)
        monkeypatch.setattr(stacks, "_xla_passes_slices", lambda: True)
        monkeypatch.setattr(lax, "empty", lambda shape, dtype: jnp.full(shape, jnp.nan, dtype))
    elif not stacks._xla_passes_slices():
        pytest.skip("This XLA gives a kernel no slice of a stack.")


def stacked_by_jax(jaxpr):
    scans = [eqn for eqn, _ in equations(jaxpr) if eqn.primitive.name == "scan"]
    ends = [zip(eqn.outvars, eqn.params["jaxpr"].out_avals, strict=True) for eqn in scans]
    return [y.aval for each in ends for y, one in each if y.aval.ndim > one.ndim > 1]


SAVING = functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable)
SCANS = {
    "dots saved": functools.partial(layers, wrap=SAVING),
    "remat": functools.partial(layers, wrap=jax.checkpoint),
    "reversed": functools.partial(layers, reverse=True),
}


@pytest.mark.sampled
@pytest.mark.usefixtures("stacks_as_on_a_gpu")
@pytest.mark.parametrize("model", SCANS.values(), ids=SCANS)
def test_a_scan_over_layers_carries_its_stacks(model, backend):
    program = compared(gradient_of(model, DELAYED, backend), STACKED, BATCHES[0])
    assert not stacked_by_jax(program)


@pytest.mark.sampled
@pytest.mark.usefixtures("stacks_as_on_a_gpu")
@pytest.mark.parametrize(
    "recipe", [DELAYED, pytest.param(CURRENT, marks=pytest.mark.slow)], ids=str
)
@pytest.mark.parametrize("model", SCANS.values(), ids=SCANS)
def test_microbatches_around_a_scan_over_layers(model, recipe, backend):
    step = accumulating(gradient_of(model, recipe, backend), lambda t, g: t + g / 2)
    program = compared(step, STACKED, BATCHES)
    assert set(weight_casts(program)) <= {1}
    sums = [eqn for eqn, _ in equations(program) if eqn.primitive.name in ("add", "div")]
    assert all(eqn.outvars[0].aval.size != STACKED["up"].size for eqn in sums)


@pytest.mark.usefixtures("stacks_as_on_a_gpu")
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 12))]
)
def test_random_scans_keep_their_results(seed, backend):
    random = np.random.default_rng(seed)
    options = {"reverse": bool(random.integers(2)), "unroll": int(random.choice([1, 1, 2]))}
    picks, length = random.integers(7, size=4), int(random.choice([1, 3, 3]))
    apply = swapped(mlp, CURRENT, backend)

    def step(p, x):
        def body(x, w):
            y = jnp.tanh(apply(w, x))
            saved = [x, y, y.ravel(), y.T, w["up"], y.sum(), (y > 0).astype(jnp.int32)]
            return y, [saved[i] for i in picks]

        return lax.scan(body, x, jax.tree.map(lambda w: w[:length], p), **options)

    compared(step, STACKED, BATCHES[0])


@pytest.mark.usefixtures("stacks_as_on_a_gpu")
@pytest.mark.parametrize("backend", ["reference"])
def test_a_result_that_is_saved_twice_has_one_stack_and_is_read_from_it():
    def step(p, x):
        def body(x, w):
            y = jnp.tanh(swapped(mlp)(w, x))
            return jnp.sin(y), (y, y.ravel())

        return lax.scan(body, x, p)

    eqns = [eqn for eqn, _ in equations(compared(step, STACKED, BATCHES[0]))]
    whole = [
        e.primitive.name for e in eqns if e.invars and e.invars[0].aval.shape[:2] == (3, TOKENS)
    ]
    assert whole.count("dynamic_update_slice") == whole.count("dynamic_slice") == 1


@pytest.mark.slow
@pytest.mark.usefixtures("stacks_as_on_a_gpu")
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("model", [SCANS["dots saved"], SCANS["remat"]])
def test_inside_a_shard_map(model, check_vma, backend):
    mesh = jax.make_mesh((min(2, jax.device_count()),), ("data",), (jax.sharding.AxisType.Auto,))

    def local(p, batches):
        p = lax.pcast(p, "data", to="varying") if check_vma else p
        total = accumulating(gradient_of(model, DELAYED, backend))(p, batches)
        return lax.psum(total, "data")

    specs = {"in_specs": (jax.P(), jax.P(None, "data")), "out_specs": jax.P()}
    step = jax.shard_map(local, mesh=mesh, check_vma=check_vma, **specs)
    assert 2 not in weight_casts(compared(step, STACKED, BATCHES))


def test_a_step_with_no_loop_of_ours_is_not_touched():
    def step(p, x):
        return lax.scan(lambda c, row: (c + row, c), x[0], gradient_of(mlp)(p, x)["down"])

    got = jax.make_jaxpr(te.with_scales(step))({}, MLP, BATCHES[0])
    with as_traced():
        assert str(got) == str(jax.make_jaxpr(te.with_scales(step))({}, MLP, BATCHES[0]))


def test_a_gradient_around_the_step_is_that_of_the_step_as_it_was():
    def step(p, x):
        return DECODERS["fori"](swapped(mlp), p, x, 2).var()

    outside = jax.grad(jax.jit(lambda p, x: te.with_scales(step)({}, p, x)[0]))
    assert_close(outside(MLP, BATCHES[0]), jax.jit(jax.grad(step))(MLP, BATCHES[0]), 2e-6)


@pytest.mark.slow
def test_a_rewritten_step_can_be_mapped():
    step = accumulating(gradient_of(mlp))
    batches = jnp.stack([BATCHES, -BATCHES])
    got = jax.jit(jax.vmap(lambda x: te.with_scales(step)({}, MLP, x)[0]))(batches)
    assert_close(got, jax.jit(jax.vmap(lambda x: step(MLP, x)))(batches), 2e-6)


def test_effects_happen_once_for_each_step_and_in_order():
    seen = []

    def step(p, x):
        def body(i, x):
            jax.experimental.io_callback(lambda i: seen.append(int(i)), None, i, ordered=True)
            return swapped(mlp)(p, x)

        return lax.fori_loop(0, 3, body, x)

    program = jax.jit(te.with_scales(step)).trace({}, MLP, BATCHES[0])
    jax.block_until_ready(program.lower().compile()({}, MLP, BATCHES[0]))
    jax.effects_barrier()
    assert seen == [0, 1, 2] and weight_casts(program.jaxpr.jaxpr) == [0, 0]


@pytest.mark.slow
def test_a_loop_may_write_to_a_mutable_array():
    def step(p, x):
        total = jax.new_ref(jnp.zeros_like(x))

        def body(_, x):
            total[...] += x
            return swapped(mlp)(p, x)

        return lax.fori_loop(0, 3, body, x), total[...]

    compared(step, MLP, BATCHES[0])


def launched(p, batches):
    return accumulating(jax.grad(lambda p, x: jnp.vdot(mlp(p, x), jnp.cos(x))))(p, batches)


@pytest.mark.parametrize("recipe", [CURRENT, DELAYED], ids=["current", "delayed"])
def test_the_launcher_rewrites_a_loop_when_it_is_lowered(recipe, backend, monkeypatch):
    programs, rewritten = [], lowering._rewritten
    monkeypatch.setattr(
        lowering, "_rewritten", lambda *a: programs.append(rewritten(*a)) or programs[-1]
    )
    with te.install({"recipe": recipe, "backend": backend, "fallback": "error"}):
        got = jax.jit(launched)(MLP, BATCHES)
    program, count = next(filter(None, programs[::-1])).jaxpr, len(programs)
    assert weight_casts(program) == [0, 0] and sums_in_gemms(program) == 2
    want = jax.jit(accumulating(gradient_of(mlp, CURRENT, backend)))(MLP, BATCHES)
    assert_close(got, want, 2e-6)
    assert len(programs) == count


@pytest.mark.parametrize("fallback", ["warn", "error"])
def test_a_loop_that_cannot_be_rewritten_is_reported(fallback, monkeypatch):
    monkeypatch.setattr(rewrite, "hoist_casts", lambda _: 1 / 0)
    expected = pytest.warns(FallbackWarning) if fallback == "warn" else pytest.raises(UsageError)
    config = {"recipe": CURRENT, "backend": "reference", "fallback": fallback}
    with te.install(config), expected as told:
        jax.jit(launched).lower(MLP, BATCHES)
    assert "ZeroDivisionError" in str(told.value if fallback == "error" else told[0].message)


def test_with_scales_reports_such_a_loop_too(monkeypatch):
    monkeypatch.setattr(rewrite, "hoist_casts", lambda _: [][0])
    step = te.with_scales(accumulating(gradient_of(mlp)))
    with pytest.warns(FallbackWarning, match="IndexError"):
        assert weight_casts(jax.make_jaxpr(step)({}, MLP, BATCHES).jaxpr) == [1, 1]


@pytest.mark.slow
@pytest.mark.usefixtures("stacks_as_on_a_gpu")
def test_no_tracer_leaks(backend):
    step = accumulating(gradient_of(layers, CURRENT, backend))
    program = jax.make_jaxpr(step)(STACKED, BATCHES)
    scaled = te.with_scales(jax.extend.core.jaxpr_as_fun(program))
    with jax.checking_leaks():
        assert not stacked_by_jax(jax.make_jaxpr(scaled)({}, *program.in_avals).jaxpr)


@pytest.mark.slow
def test_dropout_under_remat_draws_the_same_bits():
    def loss(p, x, key):
        dropped = lambda p, x, key: swapped(mlp)(p, x * jax.random.bernoulli(key, 0.5, x.shape))  # noqa: E731
        return jax.checkpoint(dropped)(p, x, key).var()

    step = accumulating(lambda p, batch: jax.grad(loss)(p, *batch))
    program = compared(step, MLP, (BATCHES, jax.random.split(jax.random.key(0))))
    assert set(weight_casts(program)) == {0}


def test_a_rewritten_loop_keeps_its_names():
    step = jax.named_scope("outer")(accumulating(gradient_of(mlp)))
    text = jax.jit(te.with_scales(step)).lower({}, MLP, BATCHES).as_text(debug_info=True)
    assert "outer/while" in text and "outer/outer" not in text


def test_dead_code_is_dropped_and_effects_are_kept():
    def fn(x):
        jax.debug.print("{}", jnp.cos(x))
        return jnp.sin(x) + BATCHES, jnp.exp(x)

    jaxpr, consts = private.without_dead_code(jax.make_jaxpr(lambda: fn(BATCHES)[0])())
    assert len(jaxpr.invars) == len(consts)
    names = {eqn.primitive.name: private.has_effects(eqn) for eqn in jaxpr.eqns}
    assert "exp" not in names and not names["cos"] and sum(names.values()) == 1
