"""Runs a traced program again, with a say in how each equation runs."""

from collections.abc import Callable, Sequence

from jax.extend.core import JaxprEqn, Literal
from jaxtyping import Array, PyTree

from te_plugin.runtime import control_flow, private
from te_plugin.runtime.control_flow import Program

Bind = Callable[[JaxprEqn, Sequence[Array]], Sequence[Array]]


def interpret(program: Program, args: Sequence[Array], bind: Bind) -> list[Array]:
    """`bind` runs each equation, under that one's names and source line."""
    jaxpr, consts = control_flow.parts(program)
    env = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *args), strict=True))

    def read(atom: PyTree) -> Array:
        return atom.val if isinstance(atom, Literal) else env[atom]

    for eqn in jaxpr.eqns:
        with private.context_of(eqn):
            outputs = bind(eqn, list(map(read, eqn.invars)))
        env.update(zip(eqn.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))
