"""Swaps an NNX module: each module in it gets a subclass whose methods go through the pass."""

import dataclasses
import functools
import inspect
from collections.abc import Callable

import jax
from flax import nnx
from jaxtyping import PyTree

import te_plugin
from te_plugin.frontends.calls import run_swapped
from te_plugin.frontends.layers import call_module, whole_or_by_layer
from te_plugin.ir.weights import key_names, layer_paths
from te_plugin.passes.audit import RuleAudit
from te_plugin.passes.driver import Swap
from te_plugin.runtime.contexts import tracing_for
from te_plugin.runtime.nnx_types import is_nnx_object
from te_plugin.runtime.tracing import PureCall, StructureChangedError, is_array, partition

Keys = tuple[str, ...]


def _paths(state: PyTree, prefix: Keys) -> list[str | None]:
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


def _run(
    swap: Swap, prefix: Keys, method: Callable[..., PyTree], args: PyTree, kwargs: PyTree
) -> PyTree:
    def returning_arrays(*args: PyTree, **kwargs: PyTree) -> PyTree:
        result = method(*args, **kwargs)
        if partition(result, is_nnx_object, is_nnx_object)[0]:
            raise StructureChangedError("it returns a module or a variable")
        return result

    call = PureCall(returning_arrays, args, kwargs)
    arrays, rebuild = partition(call.state, is_array)
    paths, model = _paths(call.state, prefix), type(args[0]).__qualname__
    # A submodule has only some of the parameters that a rule may match.
    rules = None if prefix else RuleAudit(swap.settings, (p for p in paths if p is not None))
    result, changes = run_swapped(
        lambda *arrays: call(rebuild(arrays)), arrays, paths, swap, model, rules
    )
    call.write_back(changes)
    return result


def _wrap(
    name: str, stock: Callable[..., PyTree], swap: Swap, prefix: Keys
) -> Callable[..., PyTree]:
    def inner(self: nnx.Module, *args: PyTree, **kwargs: PyTree) -> PyTree:
        call = functools.partial(stock, self, *args, **kwargs)
        if name != "__call__":
            return call()
        return call_module(self, "/".join(prefix), tracing_for.value.settings, call, args, kwargs)

    @functools.wraps(stock)
    def method(self: nnx.Module, *args: PyTree, **kwargs: PyTree) -> PyTree:
        if tracing_for.value:
            return inner(self, *args, **kwargs)
        return whole_or_by_layer(
            f"{type(self).__name__}.{name}",
            swap.settings,
            lambda: _run(swap, prefix, inner, (self, *args), kwargs),
            lambda: stock(self, *args, **kwargs),
            quiet=name != "__call__",
        )

    return method


def _computing_methods(stock: type) -> dict[str, Callable[..., PyTree]]:
    """`__call__`, and the public methods that the model's author wrote."""
    methods: dict[str, Callable[..., PyTree]] = {}
    for name in dir(stock):
        found = inspect.getattr_static(stock, name, None)
        if not inspect.isfunction(found) or (hasattr(nnx.Module, name) and name != "__call__"):
            continue
        own = not name.startswith(("_", "set_")) and not found.__module__.startswith("flax.")
        own = own and not inspect.isgeneratorfunction(found)
        if own or name in ("__call__", "attend"):
            methods[name] = found
    return methods


def blank(stock: type, swap: Swap, prefix: Keys) -> nnx.Module:
    """A swapped module with no attributes yet, for a pickle to fill."""
    return object.__new__(_swapped_class(stock, swap, prefix))


@dataclasses.dataclass
class _Unfilled:
    """Pickles as an instance of `cls` with no attributes."""

    cls: type

    def __reduce__(self) -> tuple[object, ...]:
        return object.__new__, (self.cls,)


@functools.lru_cache(maxsize=2**16)
def _swapped_class(stock: type, swap: Swap, prefix: Keys) -> type:
    def reduce(self: nnx.Module, _: int) -> PyTree:
        """Each module is swapped while it is empty, so variables that are shared stay shared."""
        state = swap.owner, prefix, self.__getstate__()
        return te_plugin.swap, (_Unfilled(stock), swap.settings.as_config()), state

    def set_state(self: nnx.Module, state: PyTree) -> None:
        # In format 1 the class came complete, and the state had only the attributes.
        if isinstance(state, tuple):
            owner, place, state = state
            same = dataclasses.replace(swap, owner=owner)
            object.__setattr__(self, "__class__", _swapped_class(stock, same, place))
        stock.__setstate__(self, state)  # type: ignore[attr-defined]

    def copy(self: nnx.Module) -> nnx.Module:
        twin = blank(stock, swap, prefix)
        set_state(twin, self.__getstate__())
        return twin

    methods = _computing_methods(stock)
    namespace = {name: _wrap(name, method, swap, prefix) for name, method in methods.items()}
    names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__}
    extras = {
        "__reduce_ex__": reduce,
        "__setstate__": set_state,
        "__copy__": copy,
        "_te_swap": swap,
    }
    is_pytree = jax.tree_util.is_tree_node(stock)
    return type(stock)(stock.__name__, (stock,), namespace | names | extras, pytree=is_pytree)


def swap_module(module: nnx.Module, swap: Swap) -> nnx.Module:
    if not vars(module):
        return blank(type(module), swap, ())
    twin = nnx.clone(module, graph=True)
    paths = _paths(nnx.state([twin], graph=True), ())
    swap.settings.check_rules(path for path in paths if path is not None)
    for keys, part in list(nnx.iter_modules(twin, graph=True)):
        cls = type(part)
        stock: PyTree = cls.__mro__[1] if "_te_swap" in vars(cls) else cls
        if _computing_methods(stock) and not issubclass(stock, nnx.List | nnx.Dict):
            object.__setattr__(
                part, "__class__", _swapped_class(stock, swap, tuple(map(str, keys)))
            )
    return twin
