"""Under `te.install`, a loop that holds our ops is rewritten when JAX lowers it.

By then every derivative has been taken and the devices are known, whichever way the step is jitted.
"""

from collections.abc import Callable

import jax
from jax.extend import core
from jax.interpreters import mlir
from jaxtyping import PyTree

from te_plugin.runtime import private
from te_plugin.step.rewrite import Rewriter, failure


def _rewritten(
    primitive: core.Primitive, ctx: mlir.LoweringRuleContext, params: PyTree
) -> core.ClosedJaxpr | None:
    inputs, outputs = (list(map(core.Var, avals)) for avals in (ctx.avals_in, ctx.avals_out))
    _, effects = primitive.abstract_eval(*ctx.avals_in, **params)
    eqn = core.new_jaxpr_eqn(inputs, outputs, primitive, params, effects)  # type: ignore[arg-type]
    run = Rewriter(private.is_for_one_device(ctx)).loop(eqn)
    return jax.make_jaxpr(run)(*ctx.avals_in) if run else None


def rewrite_loops(fall_back: Callable[[str, str], None]) -> Callable[[], None]:
    """From now on, until the result is called."""

    def lower(
        primitive: core.Primitive,
        stock: Callable[..., PyTree],
        ctx: mlir.LoweringRuleContext,
        *args: PyTree,
        **params: PyTree,
    ) -> PyTree:
        try:
            program = _rewritten(primitive, ctx, params)
        except Exception as error:
            fall_back(*failure(error))
            program = None
        if program is None:
            return stock(ctx, *args, **params)
        return mlir.lower_fun(core.jaxpr_as_fun(program))(ctx, *args)

    return private.wrap_lowerings([core.primitives.scan_p, core.primitives.while_p], lower)
