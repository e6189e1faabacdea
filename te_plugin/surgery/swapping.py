"""The front door: `swap`, `swap_function` and `build`."""

import dataclasses
import functools
import uuid
from collections.abc import Callable
from typing import Any, TypeVar

import hydra.utils
import jax
from flax import linen as nn
from flax.core import meta

from te_plugin import resolver
from te_plugin.config import Config, parse
from te_plugin.errors import UsageError
from te_plugin.surgery import linen
from te_plugin.surgery.layers import UNTRACEABLE
from te_plugin.surgery.nnx_types import is_nnx
from te_plugin.surgery.rewrite import Swap, run_swapped, tracing_for
from te_plugin.surgery.tracing import is_array, partition
from te_plugin.surgery.weights import key_names, layer_paths

_M = TypeVar("_M")


def _request(config: Config, name: str | None) -> Swap:
    settings = parse(config, name)
    if settings.backend not in ("auto", "reference"):
        casts = settings.recipe.casts or ()
        resolver.resolve("gemm" if casts else "cast", settings.backend, casts=casts)
    return Swap(settings, uuid.uuid4() if settings.stateful else None)


def swap(model: _M, config: Config = "auto", *, name: str | None = None) -> _M:
    """A Linen or NNX model with the same parameters, whose layers follow `config`.

    `config` is a recipe name, a recipe, a mapping or a DictConfig. The original stays stock, and
    an NNX result shares its arrays. `name` keeps apart the scales of two models in one step.
    """
    if isinstance(model, nn.Module):
        return linen.swap_module(model, _request(config, name))  # type: ignore[return-value]
    if is_nnx(model, "Module"):
        from te_plugin.surgery import nnx

        return nnx.swap_module(model, _request(config, name))  # type: ignore[arg-type, return-value]
    if isinstance(model, type):
        raise UsageError(f"{model.__name__} is a class. Swap an instance, or use te.build.")
    raise UsageError(
        f"te.swap takes a Linen or NNX module, not a {type(model).__name__}. "
        "For any fn(params, ...), use te.swap_function."
    )


def build(cls: Any, te: Config, **kwargs: Any) -> Any:
    """Builds `cls(**kwargs)` and swaps it. `cls` is a class or its dotted name."""
    factory = hydra.utils.get_object(cls) if isinstance(cls, str) else cls
    return swap(factory(**kwargs), te)


def _parameter_keys(params: Any) -> list[tuple[str, ...]]:
    def is_box(leaf: Any) -> bool:
        return isinstance(leaf, meta.AxisMetadata) or is_nnx(leaf, "Variable")

    return [
        key_names(keys)
        for keys, box in jax.tree.leaves_with_path(params, is_box)
        for leaf in jax.tree.leaves(box)
        if is_array(leaf)
    ]


@dataclasses.dataclass(eq=False, repr=False)
class _SwappedFunction:
    fn: Callable[..., Any]
    request: Swap

    def __call__(self, params: Any, /, *args: Any, **kwargs: Any) -> Any:
        if tracing_for.value:
            return self.fn(params, *args, **kwargs)
        arrays, rebuild = partition(params, is_array)
        paths = layer_paths(_parameter_keys(params))
        if not paths:
            raise UsageError("The first argument holds no arrays. It must be the parameters.")
        self.request.settings.check_rules(paths)
        try:
            return run_swapped(
                lambda *arrays: self.fn(rebuild(arrays), *args, **kwargs),
                arrays,
                paths,
                self.request,
            )
        except UNTRACEABLE as error:
            error.add_note(
                "te.swap_function traces the function, as jax.jit does. Swap the part of it that "
                "reads no array values in Python, and returns a pytree."
            )
            raise


def swap_function(
    fn: Callable[..., Any], config: Config = "auto", *, name: str | None = None
) -> Callable[..., Any]:
    """`swap` for any `fn(params, *args, **kwargs)`. Paths are those of the pytree `params`."""
    if not callable(fn):
        raise UsageError(f"te.swap_function takes a function, not a {type(fn).__name__}.")
    stock = fn.fn if isinstance(fn, _SwappedFunction) else fn
    return functools.update_wrapper(
        _SwappedFunction(stock, _request(config, name)), stock, updated=()
    )
