"""Under `te.install` a program does what it did, apart from its arithmetic."""

import collections
import dataclasses
import functools
import pickle
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import te_plugin as te
from te_plugin.errors import UsageError
from te_plugin.frontends import calls
from te_plugin.frontends.launcher import states

from eight_devices import needs_eight
from helpers import CURRENT, assert_close, assert_identical, each_slow, error, nnx_or_skip, normal
from launched import DELAYED, MODES, PARAMS, X, assert_stock, assert_swapped, installed, loss

pytestmark = pytest.mark.usefixtures("keeps_compiled")


def test_an_eager_gradient_is_that_of_the_swapped_function():
    with installed():
        got = jax.value_and_grad(loss)(PARAMS)
    assert_identical(got, jax.value_and_grad(te.swap_function(loss, CURRENT))(PARAMS))


def test_an_eager_loss_sees_the_values_and_types_that_it_would():
    def program():
        seen = []

        def logged(params):
            value, picks = loss(params), (X @ params["w"]).argmax(-1)
            seen.extend([str(value), float(lax.stop_gradient(value)), picks.tolist(), type(X * 2)])
            return value

        return jax.grad(logged)(PARAMS), seen

    assert_swapped(program)


def test_picks_that_python_has_read_are_the_ones_that_are_used():
    x = normal(2, 512, 16)

    def disagreements(params):
        scores = x @ params["w"]
        picks = scores > 0
        return scores.var(), (picks != np.array(picks)).sum(dtype=jnp.float32)

    with installed():
        assert jax.grad(disagreements, has_aux=True)(PARAMS)[1] == 0
    swapped = te.swap_function(lambda params: x @ params["w"] > 0, CURRENT)
    assert (swapped(PARAMS) != (x @ PARAMS["w"] > 0)).any()


@MODES
def test_a_cache_and_a_key_outlive_the_gradient(mode):
    def program():
        table, keys = functools.cache(lambda n: jax.nn.relu(jnp.tri(n))), [jax.random.key(0)]

        def noisy(params, x):
            keys[0], key = jax.random.split(keys[0])
            return loss(params, table(8) @ x + jax.random.normal(key, x.shape))

        def step(params, x):
            return [jax.grad(noisy)(params, x) for _ in range(2)], table(8)

        return mode(step)(PARAMS, X), table.cache_info()

    assert_swapped(program)


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    peak: object


@MODES
def test_metrics_that_leave_in_python_objects(mode):
    def program():
        def step(params):
            log, last = collections.defaultdict(list), None

            def logged(params):
                nonlocal last
                value = loss(params)
                last = lax.stop_gradient(value)
                log["pairs"].append((2 * last, "twice"))
                return value, (types.SimpleNamespace(mean=3 * last), Slotted(4 * last), "words")

            grads, (plain, slotted, words) = jax.grad(logged, has_aux=True)(params)
            assert words == "words"
            return grads, last, log["pairs"][0][0], plain.mean, slotted.peak

        return mode(step)(PARAMS), None

    assert_swapped(program)


@jax.custom_vjp
def counted(x):
    return x


def forward(x):
    CALLS.append(type(x))
    return x, None


CALLS = []
counted.defvjp(forward, lambda _, dy: (dy,))
OBSTACLES = {
    "branches in Python": lambda value: value / 10 if value > 100 else value,
    "custom derivative": counted,
    "side effect": jax.jit(lambda value: jax.debug.callback(CALLS.append, 1) or value),
}


@pytest.mark.parametrize("cause", OBSTACLES)
def test_an_eager_loss_that_cannot_be_swapped_runs_once(cause):
    def program():
        CALLS.clear()
        batches = iter([X, 2 * X, 3 * X])
        gradient = jax.grad(lambda params: OBSTACLES[cause](loss(params, next(batches))))
        grads = [gradient(PARAMS), gradient(PARAMS)]
        jax.effects_barrier()
        return grads, (len(list(batches)), [*CALLS])

    assert_stock(program, cause)


@MODES
def test_a_fault_in_the_pass_does_not_run_the_loss_again(mode, monkeypatch):
    monkeypatch.setattr(calls, "run_pass", lambda *_: 1 / 0)

    def program():
        batches = iter([X, 2 * X])
        return mode(jax.grad(lambda p: loss(p, next(batches))))(PARAMS), len(list(batches))

    assert_stock(program, "ZeroDivisionError")


@MODES
@pytest.mark.parametrize("kind", [KeyError, UsageError])
def test_the_losss_own_error_comes_once(mode, kind):
    calls = []

    def failing(params, x):
        calls.append(len(x))
        if len(x) < 8:
            raise kind("short")
        return loss(params, x)

    with installed(DELAYED):
        step = mode(jax.grad(failing))
        step(PARAMS, X)
        with pytest.raises(kind, match="short"):
            step(PARAMS, X[:4])
    assert calls == [8, 4]


@MODES
def test_prints_and_callbacks_happen_once(mode):
    def program():
        done = []

        def fetch():
            done.append("fetch")
            return np.asarray(X)

        def noisy(params):
            value = loss(params, io_callback(fetch, X, ordered=True))
            jax.debug.callback(lambda _: done.append("print"), value, ordered=True)
            return value

        grads = mode(jax.grad(noisy))(PARAMS)
        jax.effects_barrier()
        return grads, done

    assert_swapped(program)


@pytest.mark.parametrize("jitted", [True, *each_slow(False)])
def test_an_nnx_loss_that_changes_its_module(jitted):
    nnx = nnx_or_skip()

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.linear, self.norm = nnx.Linear(16, 16, rngs=rngs), nnx.BatchNorm(16, rngs=rngs)
            self.calls = 0

    def program():
        model, runs = Model(nnx.Rngs(0)), []

        def changing(model):
            runs.append(model.calls)
            model.calls += 1
            y = model.linear(X)
            model.peak = nnx.Intermediate(y.max())
            return jnp.square(model.norm(y) - X).mean()

        gradient = nnx.grad(changing)
        grads = (nnx.jit(lambda model: gradient(model)) if jitted else gradient)(model)
        arrays = grads["linear"]["kernel"][...], model.norm.mean[...], jax.tree.leaves(model.peak)
        return arrays, (runs, model.calls)

    assert_swapped(program, DELAYED if jitted else CURRENT)


def on_a_mesh(step):
    whole = jax.NamedSharding(
        jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,)), jax.P()
    )
    return jax.jit(step, in_shardings=whole, out_shardings=whole)


def by_equinox(step):
    return pytest.importorskip("equinox", exc_type=ImportError).filter_jit(step)


JITS = {
    "twice": lambda step: jax.jit(jax.jit(step)),
    "donated": lambda step: (
        lambda p, x: jax.jit(step, donate_argnames="params")(params=jax.tree.map(jnp.copy, p), x=x)
    ),
    "ahead of time": lambda step: lambda *args: jax.jit(step).lower(*args).compile()(*args),
    "Equinox": by_equinox,
    "on a mesh": pytest.param(on_a_mesh, marks=needs_eight),
}


@pytest.mark.parametrize("jit", JITS.values(), ids=JITS)
def test_finding_the_step_runs_it_no_more_often(jit):
    def program():
        runs = []
        step = jit(lambda params, x: jax.grad(lambda p: runs.append(len(x)) or loss(p, x))(params))
        return [step(PARAMS, x) for x in (X, X, jnp.tile(X, (2, 1)))], runs

    assert_swapped(program, DELAYED)


def test_with_jit_disabled_the_step_runs_once():
    runs = []

    def step(params):
        value, pull_back = jax.vjp(lambda p: runs.append(1) or loss(p), params)
        return pull_back(jnp.ones_like(value))

    with installed(DELAYED) as said, jax.disable_jit():
        got = jax.jit(step)(PARAMS)
    assert runs == [1] and ["current scaling" in each for each in said] == [True]
    assert_close(got, step(PARAMS), 0.25)


def train(params, x=X, **unused):
    return jax.grad(loss)(params, x)


def test_a_step_keeps_the_manners_of_a_jitted_function():
    with installed(DELAYED) as said:
        step = jax.jit(train)
        step.note = "mine"
        first = step(PARAMS, self=1)
        assert step.note == "mine" and step.__name__ == "train"
        assert step.eval_shape(PARAMS)["w"].shape == (16, 16)
        assert pickle.loads(pickle.dumps(jax.grad)) is jax.grad
        assert_close(pickle.loads(pickle.dumps(step))(PARAMS, self=1), first, 0.1)
        assert_close(jax.jit(train, static_argnames="self")(PARAMS, self="a"), first, 0.1)
    assert not said


@pytest.mark.slow
def test_no_tracer_leaks():
    with installed(DELAYED), jax.checking_leaks():
        got = jax.jit(lambda *args: train(*args))(PARAMS, X), train(PARAMS)
    assert_close(got, (train(PARAMS),) * 2, 0.25)


def test_threads_share_a_step_from_its_first_call_and_lose_no_update(monkeypatch):
    made, init = [], states.KeptState.__init__
    monkeypatch.setattr(states.KeptState, "__init__", lambda *a: made.append(a[0]) or init(*a))
    threads, steps, usual = 4, 50, sys.getswitchinterval()
    start = threading.Barrier(threads)

    def work(_):
        start.wait()
        return [step(PARAMS, X) for _ in range(steps)][-1]

    sys.setswitchinterval(1e-5)
    try:
        with (
            installed(te.recipe.DelayedScaling(amax_history_len=256)),
            ThreadPoolExecutor(threads) as pool,
        ):
            step = jax.jit(jax.grad(loss))
            got = list(pool.map(work, range(threads)))
    finally:
        sys.setswitchinterval(usual)
    assert_close(got, [train(PARAMS)] * threads, 0.25)
    ((table,),) = [state._arrays for state in made if state._arrays]
    assert (table.amax_history > 0).sum(1).tolist() == [threads * steps] * 3


@needs_eight
def test_a_shard_map_that_closes_over_a_table_gets_the_recorded_one():
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))

    def sharded(params):
        h = jnp.tanh(X @ frozen["kernel"]) @ frozen["weight"]
        local = lambda x: lax.pmean(loss(params, x) * h.var(), "data")  # noqa: E731
        return jax.shard_map(local, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P())(X)

    frozen = {"kernel": normal(2, 16, 16), "weight": normal(3, 16, 16)}
    config = {"recipe": "BF16", "rules": [{"match": "weight", "recipe": CURRENT}]}
    with te.install(config):
        got = jax.jit(jax.grad(sharded))(PARAMS)
    assert 1e-5 < error(got["w"], jax.jit(jax.grad(sharded))(PARAMS)["w"]) < 0.1


def test_a_gradient_that_nothing_reads_is_not_computed():
    def products(read):
        def step(params):
            grads = jax.grad(lambda p: loss(p["a"]) + loss(p["b"], 2 * X))(params)
            return [grads[key] for key in read]

        return jax.jit(step).lower({"a": PARAMS, "b": PARAMS}).as_text().count("call @gemm")

    with installed():
        assert products("ab") == 2 * products("a") > 0


@needs_eight
def test_a_gradient_that_is_left_unreduced():
    def step(params, x):
        params = jax.sharding.reshard(params, jax.P(reduced={"data"})), params
        grads = jax.grad(lambda both: loss(both[0], x @ both[1]["w"]))(params)
        return jax.sharding.reshard(grads, jax.P())

    def program():
        with jax.set_mesh(jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,))):
            args = jax.device_put(PARAMS, jax.P()), jax.device_put(X, jax.P("data"))
            return jax.jit(lambda *args: step(*args))(*args), None

    assert_swapped(program)
