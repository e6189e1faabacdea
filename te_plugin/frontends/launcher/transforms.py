"""`grad`, `value_and_grad` and `vjp` of JAX and NNX, as they are under `te.install`."""

import functools
import inspect
import sys
from collections.abc import Callable

from jaxtyping import PyTree

from te_plugin.frontends.launcher.current import Current, InForce
from te_plugin.runtime.contexts import differentiating, kept_stock, tracing_for

Function = Callable[..., PyTree]


def _is_library_call() -> bool:
    """JAX's kernels and ours use these transforms in their backward rules."""
    return sys._getframe(2).f_globals.get("__name__", "").startswith(("jax.", "te_plugin."))


def _run(
    installation: InForce | None,
    fn: Function,
    argnums: PyTree,
    has_aux: bool,
    go: Callable[[Function], PyTree],
) -> PyTree:
    """`go(fn)`, with `fn` swapped. A gradient inside another is part of that one's function."""
    if installation is None or differentiating.value or tracing_for.value or kept_stock.value:
        return go(fn)
    swapped = installation.get_swapper().swapped(fn, argnums, has_aux)
    with differentiating(True):
        return go(swapped)


def patched(stock: Function, current: Current) -> Function:
    signature = inspect.signature(stock)
    first = next(iter(signature.parameters))

    @functools.wraps(stock)
    def transform(*given: PyTree, **options: PyTree) -> PyTree:
        if _is_library_call():
            return stock(*given, **options)
        if not given and first not in options:
            # NNX's decorator form.
            stock(**options)
            return functools.partial(transform, **options)
        fn, *rest = given or [options.pop(first)]

        def applied(fn: Function) -> PyTree:
            return stock(fn, *rest, **options)

        if stock.__name__ == "vjp":
            return _run(current(), fn, range(len(rest)), options.get("has_aux", False), applied)
        as_it_is, chosen = applied(fn), signature.bind(fn, *rest, **options).arguments
        argnums, has_aux = chosen.get("argnums", 0), chosen.get("has_aux", False)

        @functools.wraps(as_it_is)
        def gradient(*args: PyTree, **kwargs: PyTree) -> PyTree:
            return _run(current(), fn, argnums, has_aux, lambda fn: applied(fn)(*args, **kwargs))

        return gradient

    return transform
