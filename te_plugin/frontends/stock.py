"""`te.stock`: keeps a function as it was written."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax

from te_plugin.errors import UsageError
from te_plugin.ops.dispatch import SCOPE
from te_plugin.runtime.contexts import kept_stock

P = ParamSpec("P")
R = TypeVar("R")


def stock(fn: Callable[P, R]) -> Callable[P, R]:
    """`fn`, whose layers neither `te.install` nor a swapped call around it will change.

    It may go inside or outside `jax.jit` and `jax.grad`.
    """
    if not callable(fn):
        raise UsageError(f"te.stock takes a function, not a {type(fn).__name__}.")

    @functools.wraps(fn, updated=())
    def kept(*args: P.args, **kwargs: P.kwargs) -> R:
        # No pass looks under our scope. The second one tells a jit in there from an op of ours.
        with kept_stock(True), jax.named_scope(SCOPE), jax.named_scope("stock"):
            return fn(*args, **kwargs)

    return kept
