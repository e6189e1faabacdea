"""Swaps a Linen module: a subclass whose calls go through the pass."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping

import jax
from flax import linen as nn
from flax.core import meta
from jaxtyping import Array, PyTree

import te_plugin
from te_plugin.frontends.calls import run_swapped
from te_plugin.frontends.layers import call_module, whole_or_by_layer
from te_plugin.ir.weights import key_names, layer_paths
from te_plugin.passes.audit import RuleAudit
from te_plugin.passes.driver import Swap
from te_plugin.runtime import private, registry
from te_plugin.runtime.contexts import by_layer_for, tracing_for
from te_plugin.runtime.tracing import is_array, partition


def _parameters(variables: PyTree, prefix: tuple[str, ...] = ()) -> list[tuple[str, ...] | None]:
    """For each array in a scope's variables, its keys if it is a parameter."""
    found: list[tuple[str, ...] | None] = []
    boxes = jax.tree.leaves_with_path(variables, lambda leaf: isinstance(leaf, meta.AxisMetadata))
    for keys, box in boxes:
        collection, *names = key_names(keys)
        arrays = sum(map(is_array, jax.tree.leaves(box)))
        found += [(*prefix, *names) if collection == "params" else None] * arrays
    return found


def _paths(parameters: list[tuple[str, ...] | None]) -> list[str | None]:
    paths = iter(layer_paths([keys for keys in parameters if keys is not None]))
    return [None if keys is None else next(paths) for keys in parameters]


def parameter_paths(variables: PyTree, prefix: tuple[str, ...] = ()) -> dict[tuple[str, ...], str]:
    """Each parameter's path, by its keys."""
    parameters = [keys for keys in _parameters(variables, prefix) if keys is not None]
    return dict(zip(parameters, layer_paths(parameters), strict=True))


def check_rules(swap: Swap, variables: PyTree, prefix: tuple[str, ...] = ()) -> RuleAudit | None:
    """Refuses a rule that matches no parameter. The result follows the others through a pass."""
    if not swap.settings.rules:
        return None
    paths = parameter_paths(variables, prefix).values()
    swap.settings.check_rules(paths)
    return RuleAudit(swap.settings, paths)


def _run(
    swap: Swap,
    pure: Callable[[PyTree], PyTree],
    variables: PyTree,
    parameters: list[tuple[str, ...] | None],
    model: type,
    rules: RuleAudit | None,
) -> PyTree:
    arrays, rebuild = partition(variables, is_array)

    def interceptor(
        call: Callable[..., PyTree],
        args: PyTree,
        kwargs: PyTree,
        context: private.InterceptorContext,
    ) -> PyTree:
        module = context.module
        stock = functools.partial(call, *args, **kwargs)
        if context.method_name != "__call__" or module.is_initializing():
            return stock()
        return call_module(module, "/".join(module.path), swap.settings, stock, args, kwargs)

    def traced(*arrays: Array) -> PyTree:
        with nn.intercept_methods(interceptor) if registry.layers else contextlib.nullcontext():
            return pure(rebuild(arrays))

    return run_swapped(traced, arrays, _paths(parameters), swap, model.__qualname__, rules)


@contextlib.contextmanager
def _layer_by_layer(swap: Swap, failed: nn.Module | None) -> Iterator[None]:
    """Gives each submodule's call its own pass."""
    root = failed.path if failed is not None and failed.scope is not None else ()

    def interceptor(
        call: Callable[..., PyTree],
        args: PyTree,
        kwargs: PyTree,
        context: private.InterceptorContext,
    ) -> PyTree:
        module, name = context.module, context.method_name
        inside = module.scope is not None and module.path != root
        if tracing_for.value or name == "setup" or not inside:
            return call(*args, **kwargs)
        return whole_or_by_layer(
            f"{type(module).__name__}.{name}",
            swap.settings,
            lambda: run_bound(swap, module, lambda m: getattr(m, name)(*args, **kwargs)),
            lambda: call(*args, **kwargs),
        )

    if by_layer_for.value:
        yield
        return
    with by_layer_for(swap), nn.intercept_methods(interceptor):
        yield


def run_bound(
    swap: Swap,
    module: nn.Module,
    method: Callable[[nn.Module], PyTree],
    around: Callable[[Callable[[], PyTree]], PyTree] = operator.call,
    rules: RuleAudit | None = None,
) -> PyTree:
    """`method(module)` under a swap. `around` is given the swapped call as a pure function."""

    def transform(pure: PyTree, scopes: PyTree, prefixes: PyTree) -> PyTree:
        pairs = zip(scopes, prefixes, strict=True)
        parameters = [keys for pair in pairs for keys in _parameters(*pair)]
        return around(lambda: _run(swap, pure, scopes, parameters, type(module), rules))

    return private.lift_linen(module, method, transform)


def is_taken_over() -> bool:
    """Whether an outer swap is at work. It governs every layer inside it."""
    return bool(tracing_for.value or by_layer_for.value)


@functools.lru_cache(maxsize=4096)
def _swapped_class(stock: type, swap: Swap, outermost: bool) -> type:
    def apply(
        self: nn.Module, variables: Mapping[str, PyTree], *args: PyTree, **kwargs: PyTree
    ) -> PyTree:
        def pure(variables: PyTree) -> PyTree:
            return stock.apply(self, variables, *args, **kwargs)  # type: ignore[attr-defined]

        def by_layer() -> PyTree:
            with _layer_by_layer(swap, None):
                return pure(variables)

        # Flax has its own errors for variables that are missing or wrongly nested.
        if is_taken_over() or not isinstance(variables, Mapping) or "params" not in variables:
            return pure(variables)
        rules = check_rules(swap, variables)
        whole = functools.partial(_run, swap, pure, variables, _parameters(variables), stock, rules)
        return whole_or_by_layer(f"{stock.__name__}.apply", swap.settings, whole, by_layer)

    def init_with_output(self: nn.Module, *args: PyTree, **kwargs: PyTree) -> PyTree:
        output, variables = stock.init_with_output(self, *args, **kwargs)  # type: ignore[attr-defined]
        check_rules(swap, variables)
        return output, variables

    def call(self: nn.Module, fun: Callable[..., PyTree], args: PyTree, kwargs: PyTree) -> PyTree:
        """Serves `bind`, and a swapped module inside a stock one."""

        def stock_call(module: nn.Module) -> PyTree:
            return getattr(stock, private.LINEN_CALL_HOOK)(module, fun, args, kwargs)

        def by_layer() -> PyTree:
            with _layer_by_layer(swap, self):
                return stock_call(self)

        if self.scope is None or self.is_initializing() or is_taken_over():
            return stock_call(self)
        if fun.__name__ == "setup":
            stock_call(self)
            return _swap_children(self, swap)
        if private.is_setting_up(self, fun):
            return stock_call(self)
        rules = check_rules(swap, self.variables, self.path) if outermost else None
        # Inside a parent the path tells models apart, and each call may make a new swap.
        placed = dataclasses.replace(swap, owner=None) if self.path and outermost else swap
        title = f"{stock.__name__}.{fun.__name__}"
        return whole_or_by_layer(
            title, swap.settings, lambda: run_bound(placed, self, stock_call, rules=rules), by_layer
        )

    def reduce(self: nn.Module, _: int) -> PyTree:
        arguments = private.linen_twin(self, stock), swap.settings.as_config()
        return te_plugin.swap, arguments, {"owner": swap.owner}

    def set_state(self: nn.Module, state: Mapping[str, Hashable]) -> None:
        """A copy shares its scales with the original."""
        same = dataclasses.replace(swap, owner=state["owner"])
        object.__setattr__(self, "__class__", _swapped_class(stock, same, outermost))

    methods: dict[str, Callable[..., PyTree]] = {
        "apply": apply,
        "init_with_output": init_with_output,
        private.LINEN_CALL_HOOK: call,
        "__reduce_ex__": reduce,
        "__setstate__": set_state,
    }
    namespace: dict[str, PyTree] = {name: nn.nowrap(method) for name, method in methods.items()}
    if "__hash__" in vars(stock):
        namespace["__hash__"] = nn.nowrap(lambda self: stock.__hash__(self))  # type: ignore[call-arg]
    names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__}
    return type(stock.__name__, (stock,), {**namespace, **names, "_te_swap": swap})


def _stock_class(module: nn.Module) -> type:
    cls = type(module)
    return cls.__mro__[1] if "_te_swap" in vars(cls) else cls


def _swap_children(parent: nn.Module, swap: Swap) -> None:
    """So that `bound.encoder(x)` is swapped too."""
    for child in jax.tree.leaves(list(vars(parent).values())):
        if isinstance(child, nn.Module) and child.parent is parent:
            object.__setattr__(child, "__class__", _swapped_class(_stock_class(child), swap, False))


def swap_module(module: nn.Module, swap: Swap) -> nn.Module:
    return private.linen_twin(module, _swapped_class(_stock_class(module), swap, True))
