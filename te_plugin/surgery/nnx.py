"""Swaps an NNX module: each module in it gets a subclass whose methods go through the pass."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from te_plugin.surgery.layers import registered_layer, whole_or_by_layer
from te_plugin.surgery.nnx_types import is_nnx_object
from te_plugin.surgery.rewrite import Swap, run_swapped, tracing_for
from te_plugin.surgery.tracing import PureCall, StructureChangedError, is_array, partition
from te_plugin.surgery.weights import key_names, layer_paths

Keys = tuple[str, ...]


def _paths(state: Any, prefix: Keys) -> list[str | None]:
    """For each array in the state of [module, *others], its path if it is a module weight."""
    parameters: list[Keys | None] = []
    for keys, leaf in jax.tree.leaves_with_path(state, lambda x: isinstance(x, nnx.Variable)):
        owner, *names = key_names(keys)
        own = isinstance(leaf, nnx.Param) and owner == "0"
        parameters += [(*prefix, *names) if own else None] * sum(
            map(is_array, jax.tree.leaves(leaf))
        )
    paths = iter(layer_paths([keys for keys in parameters if keys is not None]))
    return [None if keys is None else next(paths) for keys in parameters]


def _run(swap: Swap, prefix: Keys, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    def returning_arrays(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        if partition(result, is_nnx_object, is_nnx_object)[0]:
            raise StructureChangedError("it returns a module or a variable")
        return result

    call = PureCall(returning_arrays, args, kwargs)
    arrays, rebuild = partition(call.state, is_array)
    result, changes = run_swapped(
        lambda *arrays: call(rebuild(arrays)), arrays, _paths(call.state, prefix), swap
    )
    call.write_back(changes)
    return result


def _wrap(name: str, stock: Callable[..., Any], swap: Swap, prefix: Keys) -> Callable[..., Any]:
    def inner(self: nnx.Module, *args: Any, **kwargs: Any) -> Any:
        settings = tracing_for.value.settings
        layer = name == "__call__" and registered_layer(self, "/".join(prefix), settings)
        return (layer or stock)(self, *args, **kwargs)

    @functools.wraps(stock)
    def method(self: nnx.Module, *args: Any, **kwargs: Any) -> Any:
        if tracing_for.value:
            return inner(self, *args, **kwargs)
        return whole_or_by_layer(
            f"{type(self).__name__}.{name}",
            lambda: _run(swap, prefix, inner, (self, *args), kwargs),
            lambda: stock(self, *args, **kwargs),
            quiet=name != "__call__",
        )

    return method


def _computing_methods(stock: type) -> dict[str, Callable[..., Any]]:
    """`__call__`, and the public methods that the model's author wrote."""
    methods: dict[str, Callable[..., Any]] = {}
    for name in dir(stock):
        found = inspect.getattr_static(stock, name, None)
        if not inspect.isfunction(found) or (hasattr(nnx.Module, name) and name != "__call__"):
            continue
        own = not name.startswith(("_", "set_")) and not found.__module__.startswith("flax.")
        own = own and not inspect.isgeneratorfunction(found)
        if own or name in ("__call__", "attend"):
            methods[name] = found
    return methods


def _blank(stock: type, swap: Swap, prefix: Keys) -> Any:
    return object.__new__(_swapped_class(stock, swap, prefix))


@functools.lru_cache(maxsize=2**16)
def _swapped_class(stock: type, swap: Swap, prefix: Keys) -> type:
    def reduce(self: nnx.Module, _: int) -> Any:
        return _blank, (stock, swap, prefix), self.__getstate__()

    methods = _computing_methods(stock)
    namespace = {name: _wrap(name, method, swap, prefix) for name, method in methods.items()}
    names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__}
    extras = {"__reduce_ex__": reduce, "_te_swap": swap}
    is_pytree = jax.tree_util.is_tree_node(stock)
    return type(stock)(stock.__name__, (stock,), namespace | names | extras, pytree=is_pytree)


def swap_module(module: nnx.Module, swap: Swap) -> nnx.Module:
    twin = nnx.clone(module, graph=True)
    paths = _paths(nnx.state([twin], graph=True), ())
    swap.settings.check_rules(path for path in paths if path is not None)
    for keys, part in list(nnx.iter_modules(twin, graph=True)):
        cls = type(part)
        stock: Any = cls.__mro__[1] if "_te_swap" in vars(cls) else cls
        if _computing_methods(stock) and not issubclass(stock, nnx.List | nnx.Dict):
            object.__setattr__(
                part, "__class__", _swapped_class(stock, swap, tuple(map(str, keys)))
            )
    return twin
