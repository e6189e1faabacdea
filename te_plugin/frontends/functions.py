"""Swaps a function whose first argument holds its parameters."""

import dataclasses
import functools
from collections.abc import Callable

import jax
from flax.core import meta
from jaxtyping import PyTree

import te_plugin
from te_plugin.errors import UsageError
from te_plugin.frontends.calls import run_swapped
from te_plugin.frontends.launcher import parameters
from te_plugin.frontends.layers import UNTRACEABLE
from te_plugin.ir.weights import key_names, layer_paths
from te_plugin.passes.audit import RuleAudit
from te_plugin.passes.driver import Swap
from te_plugin.runtime.contexts import tracing_for
from te_plugin.runtime.nnx_types import is_nnx
from te_plugin.runtime.tracing import is_array, partition


def _parameter_keys(params: PyTree) -> list[tuple[str, ...]]:
    def is_box(leaf: object) -> bool:
        return isinstance(leaf, meta.AxisMetadata) or is_nnx(leaf, "Variable")

    return [
        key_names(keys)
        for keys, box in jax.tree.leaves_with_path(params, is_box)
        for leaf in jax.tree.leaves(box)
        if is_array(leaf)
    ]


@dataclasses.dataclass(eq=False, repr=False)
class SwappedFunction:
    """Pickles of format 1 hold these two fields by name."""

    fn: Callable[..., PyTree]
    request: Swap

    def __call__(self, params: PyTree, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        if tracing_for.value:
            return self.fn(params, *args, **kwargs)
        arrays, rebuild = partition(params, is_array)
        paths, settings = layer_paths(_parameter_keys(params)), self.request.settings
        if not paths:
            raise UsageError("The first argument holds no arrays. It must be the parameters.")
        # Stand-ins keep an array that is also in another argument from being passed over there.
        own = rebuild([jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays])
        others = parameters.weights_of(parameters.arguments(self.fn, (own, *args), kwargs, {0}))
        maybe = (each.path for each in others.candidates.values())
        settings.check_rules([*paths, *maybe, *others.paths.values()])
        try:
            return run_swapped(
                lambda *arrays: self.fn(rebuild(arrays), *args, **kwargs),
                arrays,
                paths,
                self.request,
                getattr(self.fn, "__qualname__", None),
                RuleAudit(settings, paths),
                others,
            )
        except UNTRACEABLE as error:
            error.add_note(
                "te.swap_function traces the function, as jax.jit does. Swap the part of it that "
                "reads no array values in Python, and returns a pytree."
            )
            raise

    def __reduce__(self) -> tuple[object, ...]:
        arguments = self.fn, self.request.settings.as_config()
        return te_plugin.swap_function, arguments, {"owner": self.request.owner}

    def __setstate__(self, state: dict[str, PyTree]) -> None:
        if "owner" in state:
            self.request = dataclasses.replace(self.request, owner=state["owner"])
        else:
            vars(self).update(state)


def swap_function(fn: Callable[..., PyTree], request: Swap) -> Callable[..., PyTree]:
    stock = fn.fn if isinstance(fn, SwappedFunction) else fn
    return functools.update_wrapper(SwappedFunction(stock, request), stock, updated=())
