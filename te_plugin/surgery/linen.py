"""Swaps a Linen module: a subclass whose calls go through the pass."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from flax import linen as nn
from flax.core import meta

from te_plugin import registry
from te_plugin.surgery import private
from te_plugin.surgery.layers import registered_layer, whole_or_by_layer
from te_plugin.surgery.rewrite import Swap, run_swapped, tracing_for
from te_plugin.surgery.tracing import is_array, partition
from te_plugin.surgery.weights import key_names, layer_paths

# The swap that is going through a model layer by layer, because its call could not be traced.
_by_layer_for = jax.make_user_context(default_value=None)


def _parameters(variables: Any, prefix: tuple[str, ...] = ()) -> list[tuple[str, ...] | None]:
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


def parameter_paths(variables: Any, prefix: tuple[str, ...] = ()) -> dict[tuple[str, ...], str]:
    """Each parameter's path, by its keys."""
    parameters = [keys for keys in _parameters(variables, prefix) if keys is not None]
    return dict(zip(parameters, layer_paths(parameters), strict=True))


def check_rules(swap: Swap, variables: Any, prefix: tuple[str, ...] = ()) -> None:
    if swap.settings.rules:
        swap.settings.check_rules(parameter_paths(variables, prefix).values())


def _run(swap: Swap, pure: Callable[[Any], Any], variables: Any, parameters: list[Any]) -> Any:
    arrays, rebuild = partition(variables, is_array)

    def interceptor(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        replaceable = context.method_name == "__call__" and not module.is_initializing()
        if layer := replaceable and registered_layer(module, "/".join(module.path), swap.settings):
            return layer(module, *args, **kwargs)
        return call(*args, **kwargs)

    def traced(*arrays: Any) -> Any:
        with nn.intercept_methods(interceptor) if registry.layers else contextlib.nullcontext():
            return pure(rebuild(arrays))

    return run_swapped(traced, arrays, _paths(parameters), swap)


@contextlib.contextmanager
def _layer_by_layer(swap: Swap, failed: nn.Module | None) -> Iterator[None]:
    """Gives each submodule's call its own pass."""
    root = failed.path if failed is not None and failed.scope is not None else ()

    def interceptor(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
        module, name = context.module, context.method_name
        inside = module.scope is not None and module.path != root
        if tracing_for.value or name == "setup" or not inside:
            return call(*args, **kwargs)
        return whole_or_by_layer(
            f"{type(module).__name__}.{name}",
            lambda: run_bound(swap, module, lambda m: getattr(m, name)(*args, **kwargs)),
            lambda: call(*args, **kwargs),
        )

    if _by_layer_for.value:
        yield
        return
    with _by_layer_for(swap), nn.intercept_methods(interceptor):
        yield


def run_bound(
    swap: Swap,
    module: nn.Module,
    method: Callable[[nn.Module], Any],
    around: Callable[[Callable[[], Any]], Any] = operator.call,
) -> Any:
    """`method(module)` under a swap. `around` is given the swapped call as a pure function."""

    def transform(pure: Any, scopes: Any, prefixes: Any) -> Any:
        pairs = zip(scopes, prefixes, strict=True)
        parameters = [keys for pair in pairs for keys in _parameters(*pair)]
        return around(lambda: _run(swap, pure, scopes, parameters))

    return private.lift_linen(module, method, transform)


def is_taken_over() -> bool:
    """Whether an outer swap is at work. It governs every layer inside it."""
    return bool(tracing_for.value or _by_layer_for.value)


@functools.lru_cache(maxsize=4096)
def _swapped_class(stock: type, swap: Swap, outermost: bool) -> type:
    def apply(self: nn.Module, variables: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        def pure(variables: Any) -> Any:
            return stock.apply(self, variables, *args, **kwargs)  # type: ignore[attr-defined]

        def by_layer() -> Any:
            with _layer_by_layer(swap, None):
                return pure(variables)

        # Flax has its own errors for variables that are missing or wrongly nested.
        if is_taken_over() or not isinstance(variables, Mapping) or "params" not in variables:
            return pure(variables)
        check_rules(swap, variables)
        whole = functools.partial(_run, swap, pure, variables, _parameters(variables))
        return whole_or_by_layer(f"{stock.__name__}.apply", whole, by_layer)

    def init_with_output(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        output, variables = stock.init_with_output(self, *args, **kwargs)  # type: ignore[attr-defined]
        check_rules(swap, variables)
        return output, variables

    def call(self: nn.Module, fun: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Serves `bind`, and a swapped module inside a stock one."""

        def stock_call(module: nn.Module) -> Any:
            return getattr(stock, private.LINEN_CALL_HOOK)(module, fun, args, kwargs)

        def by_layer() -> Any:
            with _layer_by_layer(swap, self):
                return stock_call(self)

        if self.scope is None or self.is_initializing() or is_taken_over():
            return stock_call(self)
        if fun.__name__ == "setup":
            stock_call(self)
            return _swap_children(self, swap)
        if private.is_setting_up(self, fun):
            return stock_call(self)
        if outermost:
            check_rules(swap, self.variables, self.path)
        # Inside a parent the path tells models apart, and each call may make a new swap.
        placed = dataclasses.replace(swap, owner=None) if self.path and outermost else swap
        title = f"{stock.__name__}.{fun.__name__}"
        return whole_or_by_layer(title, lambda: run_bound(placed, self, stock_call), by_layer)

    def reduce(self: nn.Module, _: int) -> Any:
        return swap_module, (private.linen_twin(self, stock), swap)

    methods: dict[str, Callable[..., Any]] = {
        "apply": apply,
        "init_with_output": init_with_output,
        private.LINEN_CALL_HOOK: call,
        "__reduce_ex__": reduce,
    }
    namespace: dict[str, Any] = {name: nn.nowrap(method) for name, method in methods.items()}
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
