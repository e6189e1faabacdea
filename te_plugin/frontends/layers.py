"""What the Linen and NNX front ends share: registered layers, and calls that cannot be traced."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
from jaxtyping import PyTree

from te_plugin.config import Settings
from te_plugin.errors import UsageError
from te_plugin.passes import audit
from te_plugin.recipe import none
from te_plugin.runtime import registry, resolver
from te_plugin.runtime.tracing import StructureChangedError

R = TypeVar("R")

# What a call that works outside jit can raise when it is traced.
UNTRACEABLE = (jax.errors.JAXTypeError, jax.errors.JAXIndexError, StructureChangedError)


def call_module(
    module: object,
    path: str,
    settings: Settings,
    stock: Callable[[], R],
    args: PyTree,
    kwargs: PyTree,
) -> R:
    """The module's registered layer, or else `stock()`. A subclass keeps its own `__call__`."""
    for cls in type(module).__mro__:
        if cls in registry.layers:
            layer = _usable(cls, path, settings)
            return audit.considered(
                functools.partial(layer, module, *args, **kwargs) if layer else stock
            )
        if "__call__" in vars(cls) and "_te_swap" not in vars(cls):
            break
    return stock()


def _usable(cls: type, path: str, settings: Settings) -> Callable[..., PyTree] | None:
    if isinstance(settings.recipe_for(path), none):
        return None
    layer = registry.layers[cls]
    if unmet := layer.requires.unmet(resolver.machine()):
        problem = f"The layer registered for {cls.__name__} cannot run: {unmet}."
        if settings.fallback == "error":
            raise UsageError(f"{problem} With fallback=warn the stock code would run.")
        resolver.warn_once(f"{problem} The stock code runs instead.")
        return None
    return layer.call


def whole_or_by_layer(
    title: str,
    settings: Settings,
    whole: Callable[[], R],
    by_layer: Callable[[], R],
    *,
    quiet: bool = False,
) -> R:
    """`whole()`, or if that cannot be traced, `by_layer()` with a warning.

    `quiet` spares the warning for a method, such as `init_cache`, whose job is to change a module.
    """
    try:
        return whole()
    except UNTRACEABLE as error:
        quiet = quiet and isinstance(error, StructureChangedError)
        cause = str(error) if isinstance(error, StructureChangedError) else "it reads array values"
    problem = f"{title} cannot be traced as a whole, as {cause}."
    # A rule for its own matmuls would have no effect, and no pass would see that.
    if settings.fallback == "error" and settings.rules and not quiet:
        raise UsageError(
            f"{problem} So the rules cannot reach its own matmuls. With fallback=warn its "
            "submodules would be swapped one by one."
        )
    result = by_layer()
    if not quiet:
        resolver.warn_once(
            f"{problem} Its submodules are swapped one by one: nothing is fused across them, and "
            "its own matmuls stay stock."
        )
    return result
