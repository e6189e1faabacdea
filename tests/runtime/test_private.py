"""Guards for what te_plugin.runtime.private takes from JAX and Flax."""

import contextlib
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn

import te_plugin
from te_plugin.ir.graph import Graph
from te_plugin.runtime import control_flow, private


def test_no_other_file_uses_a_private_name():
    names = r"\._src\b|get_bind_params|\.source_info\b|\.ctx\b|flax\.core import lift"
    forbidden = rf"{names}|\b(?!self\b|sys\b)\w+\._(?!replace|fields|asdict|exit)[a-z]"
    for path in Path(te_plugin.__file__).parent.rglob("*.py"):
        found = [
            m[0]
            for m in re.finditer(forbidden, path.read_text())
            if not m[0].startswith(("te_plugin", "tensor"))
        ]
        # Hydra's are apart, as a program must be able to start before JAX is imported.
        found = [name for name in found if (path.name, name) != ("hydra_files.py", "hydra._i")]
        assert path.name in ("private.py", "private_jit.py") or not found, (path, found)


def test_an_equation_runs_again_under_its_names():
    def named(x):
        with jax.named_scope("inner"):
            return jax.nn.relu(x)

    (eqn,) = jax.make_jaxpr(named)(1.0).eqns

    def again(x):
        with private.context_of(eqn):
            return private.bind(eqn, [x])[0]

    assert jax.grad(again)(0.0) == 0
    assert "inner" in jax.jit(again).lower(1.0).as_text(debug_info=True)


@pytest.mark.parametrize(
    ("fn", "operands"),
    [
        (lambda x: jax.lax.scan(lambda c, v: (c + v + x, c), x, jnp.stack([x, x])), [[0, None, 2]]),
        (lambda x: jax.lax.while_loop(lambda c: c < x, lambda c: c + x, x), [[0, None], [1, None]]),
        (lambda x: jax.lax.cond(x > 0, jnp.sin, jnp.cos, x), [[1], [1]]),
        (jax.checkpoint(jnp.sin), [[0]]),
        (jax.jit(lambda x: x + 1), [[0]]),
        (jax.nn.relu, [[0]]),
    ],
)
def test_the_primitives_that_hold_programs_are_known(fn, operands):
    eqn = jax.make_jaxpr(fn)(jnp.float32(1)).eqns[-1]
    assert [list(body.operands) for body in control_flow.bodies(eqn)] == operands


def test_only_jaxs_own_logaddexp_is_trusted():
    def trusted(fn):
        return any(private.is_logaddexp(n.eqn) for n in Graph(jax.make_jaxpr(fn)(1.0, 2.0)).nodes)

    def _logaddexp_jvp(primals, tangents):
        return jnp.maximum(*primals), tangents[0]

    mine = jax.custom_jvp(lambda a, b: jnp.maximum(a, b))
    mine.defjvp(_logaddexp_jvp)
    assert trusted(jnp.logaddexp) and not trusted(mine) and not trusted(jnp.logaddexp2)


@pytest.mark.parametrize("enabled", [False, True])
def test_varying_axes_can_be_tracked_outside_a_shard_map(enabled):
    mesh = jax.sharding.AbstractMesh((2,), ("data",), (jax.sharding.AxisType.Manual,))
    with jax.sharding.use_abstract_mesh(mesh), private.tracking_varying_axes(enabled):
        traced = jax.make_jaxpr(lambda: jax.lax.axis_index("data"), axis_env=[("data", 2)])()
    assert bool(traced.out_avals[0].manual_axis_type.varying) == enabled


def test_only_jaxs_own_softmax_rule_is_trusted():
    def trusted(fn):
        return [private.has_softmax_rule(eqn) for eqn in jax.make_jaxpr(fn)(jnp.ones(3)).eqns]

    def _softmax_jvp(primals, tangents):
        return jax.nn.softmax(*primals), tangents[0]

    mine = jax.custom_jvp(lambda x: jax.nn.softmax(x))
    mine.defjvp(_softmax_jvp)
    assert trusted(mine) == trusted(jax.nn.relu) == [False]
    # Before JAX 0.12, only this flag makes it a custom_jvp.
    with (
        jax.softmax_custom_jvp(True) if jax.__version_info__ < (0, 12) else contextlib.nullcontext()
    ):
        assert trusted(lambda x: jax.nn.softmax(x)) == [True]


def test_a_custom_vjp_gives_its_rule_and_its_options():
    def scaled(x, factor):
        return x * factor

    def backward(factor, _, dy):
        return (dy * factor,)

    fn = jax.custom_vjp(scaled, nondiff_argnums=(1,))
    fn.defvjp(lambda x, factor: (x * factor, None), backward)
    (eqn,) = jax.make_jaxpr(lambda x: fn(x, 3))(1.0).eqns
    assert private.backward_rule(eqn) == (backward, {"factor": 3})
    assert private.primal_function(eqn) is (scaled if jax.__version_info__ >= (0, 11) else None)


def test_linen_routes_methods_through_the_hook():
    seen = []

    def hook(self, method, args, kwargs):
        seen.append((method.__name__, private.is_setting_up(self, method)))
        return getattr(nn.Module, private.LINEN_CALL_HOOK)(self, method, args, kwargs)

    def setup(self):
        self.helper()

    methods = {
        "setup": setup,
        "helper": lambda self: None,
        private.LINEN_CALL_HOOK: nn.nowrap(hook),
    }
    hooked = private.linen_twin(nn.Dense(2), type("Hooked", (nn.Dense,), methods))
    hooked.init(jax.random.key(0), jnp.ones(2))
    assert seen[:3] == [("__call__", False), ("setup", True), ("<lambda>", True)]


def test_lifting_gives_the_variables_and_paths_and_writes_back():
    x, module = jnp.ones((4, 2)), nn.Sequential([nn.BatchNorm(use_running_average=False)])
    bound = module.bind(module.init(jax.random.key(0), x), mutable="batch_stats").layers[0]

    def transform(pure, variables, paths):
        assert (set(variables[0]), paths) == ({"params", "batch_stats"}, [("layers_0",)])
        return jax.jit(pure)(variables)

    private.lift_linen(bound, lambda norm: norm(x), transform)
    assert (bound.variables["batch_stats"]["mean"] > 0).all()


def test_an_interposer_sees_each_kind_of_operation():
    seen, outer = [], private.current_trace()

    def handle(operation):
        seen.append((operation.has_effects, "jax/_src" in operation.rule_file))
        return operation.run(outer, operation.operands)

    x, level = jnp.float32(2), jax.extend.core.get_opaque_trace_state()
    with jax.extend.core.set_current_trace(private.Interposer(outer, handle)):
        assert jax.extend.core.get_opaque_trace_state() == level
        y = jax.nn.relu(jax.lax.neg(x))
        jax.debug.callback(lambda _: None, y)
    assert y == 0 and seen == [(False, False), (False, True), (True, False)]


def test_the_traces_in_force_are_known():
    seen = []

    def look(x):
        here = private.current_trace()
        seen.append((private.is_staging(), private.is_being_differentiated()))
        assert private.is_tracer_of(here, x)
        return x

    jax.vmap(look)(jnp.ones(2))
    jax.grad(look)(1.0)
    jax.grad(jax.jit(look))(1.0)
    jax.jit(jax.jacfwd(look))(1.0)
    assert seen == [(False, False), (False, True), (True, False), (True, True)]


def test_a_tracer_gives_its_primal_and_its_variable():
    found = []
    jax.grad(lambda x: found.append(private.primal_of(private.current_trace(), x)) or x)(3.0)
    closed = jax.make_jaxpr(lambda x: found.append(private.atom_of(x)))(1.0)
    assert not isinstance(found[0], jax.core.Tracer) and found == [3, *closed.jaxpr.invars]
