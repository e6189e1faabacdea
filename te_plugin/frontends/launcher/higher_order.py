"""Lets a swapped gradient be differentiated again, on the stock program.

The kernels have one derivative, in reverse mode. A gradient that jit or scan has traced does not
know whether a second one will come. So its results pass through a primitive that computes nothing,
and whose own derivative is that of the stock program. The kernels' results are then unused.
"""

import functools
from collections.abc import Callable, Sequence

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Primitive, jaxprs_in_params
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, PyTree

from te_plugin.errors import UsageError
from te_plugin.ops.dispatch import SCOPE
from te_plugin.runtime import control_flow, private
from te_plugin.runtime.control_flow import Program
from te_plugin.runtime.interpreter import interpret

Flat = Callable[..., Sequence[Array]]

# Its operands are `count` results, and then the arguments from which `stock` computes them.
_or_stock_p = Primitive("te_or_stock")
_or_stock_p.multiple_results = True
_or_stock_p.def_impl(lambda *xs, count, **_: xs[:count])
_or_stock_p.def_abstract_eval(lambda *xs, count, **_: xs[:count])
mlir.register_lowering(_or_stock_p, lambda _, *xs, count, **__: xs[:count], cacheable=False)
private.pass_high_types_through(_or_stock_p)


def _on_some(fn: Flat, arrays: Sequence[Array], chosen: Sequence[bool]) -> tuple[Flat, list[Array]]:
    """`fn` as a function of the chosen arrays, and those."""

    def partial(*given: Array) -> Sequence[Array]:
        new = iter(given)
        return fn(*(next(new) if c else x for x, c in zip(arrays, chosen, strict=True)))

    return partial, [x for x, c in zip(arrays, chosen, strict=True) if c]


def _jvp(
    primals: Sequence[Array],
    tangents: Sequence[PyTree],
    *,
    count: int,
    stock: Flat,
    tell: Callable[[], None],
) -> PyTree:
    tell()
    moving = [not isinstance(t, ad.Zero) for t in tangents[count:]]
    fn, arrays = _on_some(stock, primals[count:], moving)
    return jax.jvp(fn, arrays, [t for t in tangents[count:] if not isinstance(t, ad.Zero)])


def _batch(
    axis: PyTree,
    arrays: Sequence[Array],
    dims: Sequence[int | None],
    *,
    count: int,
    stock: Flat,
    **rest: PyTree,
) -> PyTree:
    named = {"axis_name": axis.name, "axis_size": axis.size, "spmd_axis_name": axis.spmd_name}
    mapped = jax.vmap(
        lambda *xs: tuple(stock(*xs)), tuple(dims[count:]), tuple(dims[:count]), **named
    )
    return _or_stock_p.bind(*arrays, count=count, stock=mapped, **rest), dims[:count]


def _pruned(used: Sequence[bool], *rest: PyTree) -> tuple[list[bool], JaxprEqn | None]:
    # From jax 0.12, the equation comes after the operands that are live.
    eqn, stock = rest[-1], rest[-1].params["stock"]
    live = [*used, *[any(used)] * (len(eqn.invars) - len(used))]

    def kept(things: Sequence[PyTree], flags: Sequence[bool] = used) -> list[PyTree]:
        return [thing for thing, flag in zip(things, flags, strict=True) if flag]

    if all(used) or not any(used):
        return live, eqn if any(used) else None
    params = {**eqn.params, "count": sum(used), "stock": lambda *xs: kept(stock(*xs))}
    return live, eqn.replace(
        invars=kept(eqn.invars, live), outvars=kept(eqn.outvars), params=params
    )


ad.primitive_jvps[_or_stock_p] = _jvp
batching.fancy_primitive_batchers[_or_stock_p] = _batch
private.dce_rules[_or_stock_p] = _pruned


def run_quietly(program: Program, *arrays: Array) -> list[Array]:
    """Runs a program a second time, and so without its prints."""
    return interpret(program, arrays, _quietly)


def _quietly(eqn: JaxprEqn, arrays: Sequence[Array]) -> Sequence[Array]:
    name, bodies = eqn.primitive.name, control_flow.bodies(eqn)
    if name in ("debug_print", "debug_callback", "io_callback"):
        if eqn.outvars:
            raise UsageError(
                "A loss that reads from an io_callback cannot be differentiated twice under "
                "te.install. Make that call outside the loss."
            )
        return []
    if not eqn.effects or not bodies or name in control_flow.CUSTOM_DERIVATIVES:
        return private.bind(eqn, arrays)
    return control_flow.emit(
        eqn, arrays, lambda i, arrays, state, _: (run_quietly(bodies[i].jaxpr, *arrays), state)
    )[0]


def holds_a_gradient(program: Program, in_backward: bool = False) -> bool:
    """Whether it has a backward pass's matmuls. The pass would take them for a forward one's."""
    for eqn in control_flow.parts(program)[0].eqns:
        backward = in_backward or "transpose" in private.scope_names(eqn)
        if backward and eqn.primitive.name in ("dot_general", "ragged_dot_general"):
            return True
        if any(holds_a_gradient(body, backward) for body in jaxprs_in_params(eqn.params)):
            return True
    return False


def _pulled(fn: Flat, arrays: Sequence[Array], learnt: Sequence[bool], primary: int) -> PyTree:
    """The outputs, and the pullback of the first `primary` of them to the learnt arrays."""
    partial, chosen = _on_some(fn, arrays, learnt)

    def split(*chosen: Array) -> PyTree:
        outputs = partial(*chosen)
        return outputs[:primary], outputs[primary:]

    first, pull_back, rest = jax.vjp(split, *chosen, has_aux=True)
    return [*first, *rest], pull_back


def run_with_stock_behind(
    swapped: Flat, program: Program, arrays: Sequence[Array], primary: int, tell: Callable[[], None]
) -> Sequence[Array]:
    """`swapped(*arrays)`, under the trace of a gradient of its first `primary` outputs.

    Any further derivative is taken of `program`, and calls `tell`.
    """
    if not all(isinstance(jax.typeof(x), jax.core.ShapedArray) for x in arrays):
        # A mutable array cannot go through a custom_vjp, nor be written twice.
        return swapped(*arrays)
    learnt = [private.is_tracer_of(private.current_trace(), x) for x in arrays]
    stock, inputs = functools.partial(run_quietly, program), len(arrays)

    def stopped(tree: PyTree) -> PyTree:
        with jax.named_scope(SCOPE):
            return lax.stop_gradient(tree)

    def or_stock(results: Sequence[Array], fn: Flat, given: Sequence[Array]) -> list[Array]:
        return _or_stock_p.bind(*results, *given, count=len(results), stock=fn, tell=tell)

    def stock_gradient(*given: Array) -> Sequence[Array]:
        return _pulled(stock, given[:inputs], learnt, primary)[1](list(given[inputs:]))

    def forward(*given: Array) -> PyTree:
        outputs, pull_back = _pulled(swapped, stopped(given), learnt, primary)
        return or_stock(outputs, stock, given), (pull_back, given)

    def backward(saved: PyTree, cotangents: Sequence[Array]) -> PyTree:
        pull_back, given = saved
        first = list(cotangents[:primary])
        if private.is_being_differentiated():
            # jax.linear_transpose would stop at the kernels, even if nothing used them.
            tell()
            grads = iter(stock_gradient(*given, *first))
        else:
            grads = iter(or_stock(pull_back(stopped(first)), stock_gradient, [*given, *first]))
        return tuple(next(grads) if is_learnt else None for is_learnt in learnt)

    call = jax.custom_vjp(swapped)
    call.defvjp(forward, backward)
    return call(*arrays)
