"""Picks out the jitted calls that may run a model, at a cost that small functions do not feel."""

import functools
from collections.abc import Callable, Collection

from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxprs_in_params

from te_plugin.frontends.launcher.current import Current
from te_plugin.runtime import control_flow, private_jit
from te_plugin.runtime.contexts import differentiating, kept_stock, tracing_for

_MATMULS = ("conv_general_dilated", "dot_general", "ragged_dot_general")


def has_a_matmul(program: control_flow.Program, hidden: Collection[str] = ()) -> bool:
    """Outside the `hidden` name scopes."""
    seen = set[int]()

    def within(program: control_flow.Program) -> bool:
        jaxpr = control_flow.parts(program)[0]
        is_new = id(jaxpr) not in seen
        seen.add(id(jaxpr))
        return is_new and any(map(holds, jaxpr.eqns))

    def holds(eqn: JaxprEqn) -> bool:
        if any(name in hidden for name in private_jit.scopes_of(eqn)):
            return False
        return eqn.primitive.name in _MATMULS or any(map(within, jaxprs_in_params(eqn.params)))

    return within(program)


def _is_wanted(fn: object) -> bool:
    """Outside jit, each function of `jax.numpy` is a jitted call too."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    is_jaxs = str(getattr(fn, "__module__", "")).startswith("jax.")
    return not (is_jaxs or differentiating.value or tracing_for.value or kept_stock.value)


def swap_jitted_calls(current: Current) -> Callable[[], None]:
    """From now on, until the result is called."""

    def rewrite(call: private_jit.JitCall) -> ClosedJaxpr | None:
        installation = current()
        if installation is None or not has_a_matmul(call.program):
            return None
        return installation.get_swapper().without_gradient(call)

    return private_jit.wrap_jitted_calls(_is_wanted, rewrite)
