"""What the Linen and NNX front ends share: registered layers, and calls that cannot be traced."""

from collections.abc import Callable
from typing import Any

import jax

from te_plugin import registry, resolver
from te_plugin.config import Settings
from te_plugin.errors import UsageError
from te_plugin.recipe import none
from te_plugin.surgery.tracing import StructureChangedError

# What a call that works outside jit can raise when it is traced.
UNTRACEABLE = (jax.errors.JAXTypeError, jax.errors.JAXIndexError, StructureChangedError)


def registered_layer(module: Any, path: str, settings: Settings) -> Callable[..., Any] | None:
    """The replacement for this module's `__call__`. A subclass that overrides it keeps its own."""
    for cls in type(module).__mro__:
        if cls in registry.layers:
            break
        if "__call__" in vars(cls) and "_te_swap" not in vars(cls):
            return None
    else:
        return None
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
    title: str, whole: Callable[[], Any], by_layer: Callable[[], Any], *, quiet: bool = False
) -> Any:
    """`whole()`, or if that cannot be traced, `by_layer()` with a warning.

    `quiet` spares the warning for a method, such as `init_cache`, whose job is to change a module.
    """
    try:
        return whole()
    except UNTRACEABLE as error:
        quiet = quiet and isinstance(error, StructureChangedError)
        cause = str(error) if isinstance(error, StructureChangedError) else "it reads array values"
    result = by_layer()
    if not quiet:
        resolver.warn_once(
            f"{title} cannot be traced as a whole, as {cause}. Its submodules are swapped one by "
            "one: nothing is fused across them, and its own matmuls stay stock."
        )
    return result
