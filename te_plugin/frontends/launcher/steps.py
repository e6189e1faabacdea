"""`jax.jit` under `te.install`, where the plugin keeps the state of delayed scaling.

A jitted function runs as it is until lowering meets a scale that nobody gives. From then on it is
a step: it runs as under `te.with_scales`, with the state as one more argument that its caller never
sees.
"""

import contextlib
import contextvars
import functools
import inspect
import threading
import types
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence

import jax
import wrapt
from jax.extend.core import get_opaque_trace_state
from jaxtyping import PyTree

from te_plugin.errors import UsageError
from te_plugin.frontends.launcher.current import Current
from te_plugin.frontends.launcher.states import KeptState, LacksEntriesError, replicated_beside
from te_plugin.runtime.contexts import differentiating, holding

Function = Callable[..., PyTree]
Options = Mapping[str, PyTree]

_INSTEAD = "current scaling is used in place of delayed scaling"
# Whether the function that is being lowered could be made a step.
_can_keep = contextvars.ContextVar("can_keep", default=False)


class _NeedsScalesError(Exception):
    """Lowering has met a scale. Nothing has run, and nothing has been donated."""


class _CannotKeepError(Exception):
    """`te.with_scales` has refused a step."""


class ScaleKeeper:
    """The owner of every swapped layer's scales, and the functions that have turned out steps."""

    def __init__(self, fall_back: Callable[[str, str], None]) -> None:
        self._fall_back = fall_back
        # A trainer may call jax.jit anew in each step, so the state goes with the function.
        self.steps = weakref.WeakKeyDictionary[Function, "_Step | None"]()
        self._lock = threading.Lock()

    def make_a_step(self, fn: Function, stock_jit: Function) -> None:
        """Several threads may have found that it is one."""
        with self._lock:
            self.steps.setdefault(fn, _Step(fn, stock_jit))

    def on_missing_scale(self) -> None:
        # In the midst of a gradient the program's code is running, and cannot start again.
        if _can_keep.get() and not differentiating.value:
            raise _NeedsScalesError
        self._fall_back(
            "The scales cannot be kept, as a gradient is taken outside any jax.jit that was called "
            "after te.install",
            _INSTEAD,
        )

    def give_up(self, fn: Function, error: _CannotKeepError) -> None:
        self._fall_back(f"The scales cannot be kept: {str(error).rstrip('.')}", _INSTEAD)
        self.steps[fn] = None


def _numbers(given: int | Sequence[int] | None) -> list[int]:
    return [given] if isinstance(given, int) else list(given or ())


class _Step:
    """A function with the state as its first argument, and that state on each set of devices."""

    def __init__(self, fn: Function, stock_jit: Function) -> None:
        self._fn, self._jit = weakref.ref(fn), stock_jit
        self._states: dict[jax.sharding.Sharding | None, KeptState] = {}
        # One for each choice of static arguments. JAX's caches know a function by its identity.
        self._functions: dict[str, Function] = {}
        self._signature: inspect.Signature | None = None
        with contextlib.suppress(ValueError, TypeError):
            self._signature = inspect.signature(fn)

    def state(self, sharding: jax.sharding.Sharding | None) -> KeptState:
        return self._states.get(sharding) or self._states.setdefault(sharding, KeptState(sharding))

    def _function(self, static: Options) -> Function:
        from te_plugin.step.packed import with_tables

        def step(scales: PyTree, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
            def call() -> PyTree:
                return self._jit(self._fn(), **static)(*args, **kwargs)

            # Only this runs the program's own code, if the trial has not. JAX keeps the trace.
            jax.eval_shape(call)
            try:
                return with_tables(call, scales, functools.partial(LacksEntriesError, len(scales)))
            except UsageError as error:
                raise _CannotKeepError(error) from None

        step.__name__ = getattr(self._fn(), "__name__", step.__name__)
        if self._signature:
            # JAX reads it to match the names of static and donated arguments to their places.
            first = inspect.Parameter("te_scales", inspect.Parameter.POSITIONAL_ONLY)
            parameters = [first, *self._signature.parameters.values()]
            vars(step)["__signature__"] = self._signature.replace(parameters=parameters)
        return step

    def _places(self, options: Options, kind: str) -> list[int]:
        """Those of the static or the donated arguments, after the state is put first."""
        numbers, names = options.get(f"{kind}_argnums"), options.get(f"{kind}_argnames") or ()
        if numbers is None:
            names = [names] if isinstance(names, str) else names
            known = self._signature.parameters if self._signature else ()
            numbers = [i for i, name in enumerate(known) if name in names]
        return [i + (i >= 0) for i in _numbers(numbers)]

    def jitted(self, options: Options, count: int, sharding: PyTree) -> Function:
        """For `count` positional arguments, and a state that has this sharding."""
        shifted = {key: value for key, value in options.items() if key != "donate_argnames"}
        shifted["donate_argnums"] = (0, *self._places(options, "donate"))
        if options.get("static_argnums") is not None:
            shifted["static_argnums"] = self._places(options, "static")
        if options.get("in_shardings") is not None:
            given = options["in_shardings"]
            if not isinstance(given, tuple | list) or isinstance(given, jax.P):
                static = {i % (count + 1) for i in self._places(options, "static") if i <= count}
                given = [given] * (count - len(static))
            shifted["in_shardings"] = (None, *given)
        on_mesh = sharding if isinstance(sharding, jax.NamedSharding) else None
        shifted["out_shardings"] = options.get("out_shardings"), on_mesh
        statics = {key: value for key, value in options.items() if key.startswith("static_")}
        step = self._functions.setdefault(repr(statics), self._function(statics))
        return self._jit(step, **shifted)


class _Jitted(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """wrapt keeps the attributes whose names start with `_self_` on the proxy."""

    def __init__(
        self,
        fn: Function,
        options: Options,
        jit: Function,
        current: Current,
    ) -> None:
        super().__init__(jit(fn, **options))
        self._self_fn, self._self_options, self._self_jit = fn, options, jit
        self._self_current, self._self_steps = current, dict[Hashable, PyTree]()

    def _keeper(self) -> ScaleKeeper | None:
        installation = self._self_current()
        return installation.swapper.keeper if installation and installation.swapper else None

    def _either(
        self,
        args: PyTree,
        kwargs: PyTree,
        as_it_is: Callable[[], PyTree],
        as_a_step: Callable[[Function, KeptState], PyTree],
    ) -> PyTree:
        fn, options, keeper = self._self_fn, self._self_options, self._keeper()
        if not _is_outermost() or jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return as_it_is()
        if not keeper or fn not in keeper.steps:
            with holding(_can_keep, True), contextlib.suppress(_NeedsScalesError):
                return as_it_is()
            keeper = self._keeper()
            assert keeper is not None
            keeper.make_a_step(fn, self._self_jit)
        if step := keeper.steps[fn]:
            sharding = replicated_beside((options, args, kwargs))
            state = step.state(sharding)
            if (key := (step, len(args), sharding)) not in self._self_steps:
                self._self_steps[key] = step.jitted(options, *key[1:])
            jitted = self._self_steps[key]
            try:
                while True:
                    try:
                        return as_a_step(jitted, state)
                    except LacksEntriesError as lack:
                        state.add(lack)
            except _CannotKeepError as error:
                keeper.give_up(fn, error)
        return as_it_is()

    def __call__(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        return self._either(
            args,
            kwargs,
            lambda: self.__wrapped__(*args, **kwargs),
            lambda jitted, state: state.run(jitted, args, kwargs),
        )

    def _lower(self, stock: PyTree, args: PyTree, kwargs: PyTree, **how: PyTree) -> PyTree:
        def as_a_step(jitted: PyTree, state: KeptState) -> _Stage:
            lowered = jitted.trace(state.shapes, *args, **kwargs).lower(**how)
            return _Stage(lowered, stock, state.blank())

        return self._either(args, kwargs, lambda: stock.lower(**how), as_a_step)

    def trace(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        stock = self.__wrapped__.trace(*args, **kwargs)
        return _Traced(stock, functools.partial(self._lower, stock, args, kwargs))

    def lower(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        return self.trace(*args, **kwargs).lower()

    def clear_cache(self) -> None:
        for jitted in (self.__wrapped__, *self._self_steps.values()):
            jitted.clear_cache()

    def __get__(self, instance: object, _: type | None = None) -> Function:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce_ex__(self, protocol: PyTree) -> PyTree:
        """It is jitted again where it is loaded, under the launcher if there is one."""
        return functools.partial(jax.jit, **self._self_options), (self._self_fn,)

    def __copy__(self, *_: object) -> "_Jitted":
        return self

    __deepcopy__ = __copy__


class _Traced(wrapt.ObjectProxy):  # type: ignore[type-arg]
    def __init__(self, stock: PyTree, lower: Function) -> None:
        super().__init__(stock)
        self._self_lower = lower

    def lower(self, **how: PyTree) -> PyTree:
        return self._self_lower(**how)


def _without_state(name: str) -> property:
    def read(stage: "_Stage") -> PyTree:
        found = getattr(stage.__wrapped__, name)
        return (found[0][1:], found[1]) if name.startswith("input_") else found[0]

    return property(read)


def _as_traced(name: str) -> property:
    return property(lambda self: getattr(self._self_traced, name))


class _Stage(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A step that is lowered or compiled ahead of time. It describes only its caller's arrays."""

    def __init__(self, stage: PyTree, traced: PyTree, state: KeptState) -> None:
        super().__init__(stage)
        self._self_traced, self._self_state = traced, state

    def compile(self, *args: PyTree, **kwargs: PyTree) -> "_Stage":
        compiled = self.__wrapped__.compile(*args, **kwargs)
        return _Stage(compiled, self._self_traced, self._self_state.blank())

    def __call__(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        return self._self_state.run(self.__wrapped__, args, kwargs)

    input_shardings, input_formats, output_shardings, output_formats, out_info = map(
        _without_state,
        ("input_shardings", "input_formats", "output_shardings", "output_formats", "out_info"),
    )
    args_info, donate_argnums, in_avals, in_tree, out_tree = map(
        _as_traced, ("args_info", "donate_argnums", "in_avals", "in_tree", "out_tree")
    )


def _is_outermost() -> bool:
    here = get_opaque_trace_state()
    with jax.core.eval_context():
        return here == get_opaque_trace_state()


def patched_jit(stock: Function, current: Current) -> Function:
    @functools.wraps(stock)
    def jit(*given: Function, **options: PyTree) -> Function:
        if len(given) > 1:
            return stock(*given, **options)
        if not given:
            return functools.partial(jit, **options)
        return _Jitted(given[0], options, stock, current)

    return jit
