"""The private names by which the launcher sees a jitted call. A test guards each.

They are apart from `private.py`, which imports Flax: Flax may be half imported when these load.
"""

import itertools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax._src import core, pjit
from jax._src.interpreters import batching
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jaxtyping import PyTree

_PLUMBING = ("jax._src.pjit", "jax._src.traceback_util", __name__)


class JitCall(NamedTuple):
    """The call of a jitted function, once it is traced. `traced` and `options` are JAX's own."""

    fn: Callable[..., PyTree]
    args: Sequence[PyTree]
    kwargs: dict[str, PyTree]
    traced: Any
    options: Any

    @property
    def program(self) -> ClosedJaxpr:
        return self.traced.params["jaxpr"]

    def with_inputs(self, inputs: Sequence[PyTree]) -> tuple[Sequence[PyTree], dict[str, PyTree]]:
        """The function's arguments, with these in the places of the program's inputs."""
        own = len(self.traced.consts)
        dynamic, named = self.traced.in_tree.unflatten(inputs[own:])
        count, rest = len(self.args), iter(dynamic)
        static = {i % count for i in self.options.static_argnums if -count <= i < count}
        args = [arg if i in static else next(rest) for i, arg in enumerate(self.args)]
        return _as_equinox_got_them(self.fn, _as_nnx_got_them((args, self.kwargs | named)))


def _as_nnx_got_them(arguments: PyTree) -> PyTree:
    """`nnx.jit` hands JAX each module as a bare list of arrays."""
    nnx: Any = sys.modules.get("flax.nnx")
    packed = getattr(sys.modules.get("flax.nnx.extract"), "NodeStates", None)
    if nnx is None or packed is None:
        return arguments

    def is_packed(node: Any) -> bool:
        return isinstance(node, packed)

    leaves, structure = jax.tree.flatten(arguments, is_packed)
    if not any(map(is_packed, leaves)):
        return arguments
    with nnx.merge_context() as context:
        whole = [context.unflatten(x.graphdef, *x.states) if is_packed(x) else x for x in leaves]
    return jax.tree.unflatten(structure, whole)


def _as_equinox_got_them(fn: object, arguments: PyTree) -> PyTree:
    """So does `filter_jit`, with the function itself among them."""
    if getattr(fn, "__module__", None) != "equinox._jit":
        return arguments
    (donated, kept, static), _ = arguments
    combine = sys.modules["equinox._compile_utils"].hashable_combine
    dynamic = map((donated | kept).get, ("fun", "first", "rest"))
    function, first, (rest, kwargs) = map(combine, dynamic, static)
    return [first, *rest[:-1]], {**kwargs, "self": function}


def _is_outermost() -> bool:
    """Whether no jit, loop or derivative is around this call."""
    trace: Any = core.trace_ctx.trace
    while isinstance(trace, batching.BatchTrace):
        trace = trace.parent_trace
    return isinstance(trace, core.EvalTrace)


def _frames() -> Iterator[Any]:
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        yield frame


def _is_only_looked_at() -> bool:
    """`make_jaxpr`, `eval_shape` and `export` trace a function by jitting it."""
    inside = [*itertools.takewhile(lambda f: f.f_globals.get("__name__") in _PLUMBING, _frames())]
    names = {frame.f_code.co_name for frame in inside}
    caller = inside[-1].f_back.f_globals.get("__name__", "") if inside[-1].f_back else ""
    return "jit_eval_shape" in names or ("jit_trace" in names and caller.startswith("jax."))


def _is_for_the_default_platform(call: JitCall, arrays: Sequence[PyTree]) -> bool:
    params, device = call.traced.params, jax.config.jax_default_device  # type: ignore[attr-defined]
    given = [x.sharding for x in arrays if isinstance(x, jax.ShapeDtypeStruct) or _is_real(x)]
    shardings = {*given, *params["in_shardings"], *params["out_shardings"]}
    placed: Iterator[Any]
    placed = (s for s in shardings if isinstance(s, jax.sharding.Sharding) and s._is_concrete)
    platforms = {next(iter(each.device_set)).platform for each in placed}
    platforms |= {getattr(device, "platform", device)} if device else set()
    return platforms <= {jax.default_backend()}


def _is_real(x: object) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, core.Tracer)


def scopes_of(eqn: JaxprEqn) -> list[str]:
    return [part.name for part in eqn.source_info.name_stack.stack]


def current_scopes() -> list[str]:
    return [part.name for part in source_info_util.current_name_stack().stack]


def _in_place_of(stock: ClosedJaxpr, new: ClosedJaxpr) -> ClosedJaxpr:
    """With the names of the arguments and results, which errors and compiled programs show."""
    return ClosedJaxpr(new.jaxpr.replace(debug_info=stock.jaxpr.debug_info), new.consts)


def wrap_jitted_calls(
    is_wanted: Callable[[object], bool], rewrite: Callable[[JitCall], ClosedJaxpr | None]
) -> Callable[[], None]:
    """Until the result is called, an outermost jit runs or lowers what `rewrite` makes of it.

    It is asked once for each trace. JAX's own caches keep the stock trace, which therefore serves
    any derivative, and a call that JAX has compiled already never gets here.
    """
    stock, known = pjit._infer_params, weakref.WeakKeyDictionary[ClosedJaxpr, ClosedJaxpr | None]()

    def infer_params(fn: PyTree, options: PyTree, args: PyTree, kwargs: PyTree) -> PyTree:
        traced, arrays = stock(fn, options, args, kwargs)
        if not _is_outermost() or not is_wanted(fn):
            return traced, arrays
        call = JitCall(fn, args, kwargs, traced, options)
        if known.get(program := call.program, True) is None or _is_only_looked_at():
            return traced, arrays
        if not _is_for_the_default_platform(call, arrays):
            return traced, arrays
        if program not in known:
            new = rewrite(call)
            known[program] = new and _in_place_of(program, new)
        return traced._replace(params={**traced.params, "jaxpr": known[program] or program}), arrays

    pjit._infer_params = infer_params  # type: ignore[assignment]
    return lambda: setattr(pjit, "_infer_params", stock)
