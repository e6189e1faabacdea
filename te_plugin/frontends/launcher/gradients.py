"""Swaps the functions that a program differentiates, and tells the user what came of it."""

import contextlib
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence

import jax
from jax.interpreters import ad
from jaxtyping import Array, PyTree

from te_plugin.config import Settings
from te_plugin.errors import UsageError
from te_plugin.frontends import calls
from te_plugin.frontends.launcher import parameters
from te_plugin.frontends.launcher.steps import ScaleKeeper
from te_plugin.passes import audit, driver
from te_plugin.passes.entries import STOCK, Entry
from te_plugin.recipe import none
from te_plugin.report.summary import summary
from te_plugin.runtime import resolver
from te_plugin.runtime.preview import preview
from te_plugin.runtime.tracing import PureCall, is_array, partition

Function = Callable[..., PyTree]


def _title(fn: Function) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return getattr(inspect.unwrap(fn), "__name__", type(fn).__name__)


class Swapper:
    def __init__(self, settings: Settings, gpu: str | None) -> None:
        self._settings, self._gpu, self._rules = settings, gpu, audit.RuleAudit(settings)
        self.keeper = ScaleKeeper(self._fall_back)
        # Each model has a name, which keeps its scales apart, and is reported once.
        self._names: dict[Hashable, str] = {}
        self._reported: set[str] = set()
        self._obstacle: str | None = "no function that was differentiated has a layer that it knows"

    def why_nothing_was_swapped(self) -> str | None:
        return self._obstacle

    def _note(self, obstacle: str | None) -> None:
        self._obstacle = self._obstacle and obstacle

    def _fall_back(self, problem: str, instead: str) -> None:
        if self._settings.fallback == "error":
            raise UsageError(f"{problem}. With fallback=warn, {instead}.")
        resolver.warn_once(f"{problem}. So {instead}.")

    def _cannot_swap(self, fn: Function, cause: str) -> None:
        problem = f"{_title(fn)} cannot be swapped: {cause}"
        self._note(problem)
        self._fall_back(problem, "it runs as it was written")

    def swapped(
        self, fn: Function, argnums: PyTree, outer_args: Sequence[PyTree], by_nnx: bool
    ) -> Function:
        """`outer_args` are those that the transform gets, and `fn` gets traced copies of them."""
        if isinstance(self._settings.recipe, none) and not self._settings.rules:
            self._note("the recipe is none")
            return fn
        if any(isinstance(leaf, ad.JVPTracer) for leaf in jax.tree.leaves(outer_args)):
            self._cannot_swap(fn, "its gradient is differentiated again, in forward mode")
            return fn

        @functools.wraps(fn, updated=())
        def swapped(*args: PyTree, **kwargs: PyTree) -> PyTree:
            given: PyTree = argnums if isinstance(argnums, Iterable) else [argnums]
            # NNX's DiffState holds the number.
            numbers = {int(getattr(each, "argnum", each)) % max(len(args), 1) for each in given}
            try:
                with preview(self._gpu) if self._gpu else contextlib.nullcontext():
                    return self._run(fn, numbers, by_nnx, args, kwargs)
            except UsageError:
                raise
            except Exception as error:
                cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            # If the mistake is the program's own, this raises it.
            result = fn(*args, **kwargs)
            self._cannot_swap(fn, f"tracing and rewriting it raised {cause.rstrip('.')}")
            return result

        return swapped

    def _run(
        self,
        fn: Function,
        differentiated: Collection[int],
        by_nnx: bool,
        args: PyTree,
        kwargs: PyTree,
    ) -> PyTree:
        holders = parameters.arguments(fn, args, kwargs, differentiated)
        paths, candidates = parameters.weights_of([*holders, *parameters.closed_over(fn)])
        # NNX objects can be changed only in the trace that made them, so ours makes new ones.
        call = PureCall(fn, args, kwargs) if by_nnx else None
        trained = {i: args[i] for i in differentiated}
        arrays, rebuild = partition(call.state if call else trained, is_array)
        if not any(array.ndim > 1 for array in arrays) and not call:
            return fn(*args, **kwargs)

        def traced(*arrays: Array) -> PyTree:
            if call:
                return call(rebuild(arrays))
            return fn(*(dict(enumerate(args)) | rebuild(arrays)).values(), **kwargs), None

        shapes = tuple((paths.get(id(array)), array.shape) for array in arrays)
        name = self._names.setdefault((_title(fn), shapes), f"model_{len(self._names)}")
        swap = driver.Swap(dataclasses.replace(self._settings, name=name), self.keeper, True)
        (result, changes), entries = calls.run_among(
            traced, arrays, paths, candidates, swap, self._rules
        )
        self._report(fn, name, entries)
        if call:
            call.write_back(changes)
        return result

    def _report(self, fn: Function, name: str, entries: Sequence[Entry]) -> None:
        if not entries or name in self._reported:
            return
        self._reported.add(name)
        largest = max(entries, key=lambda entry: entry.flops).layer
        taken = any(entry.layer.backend != STOCK for entry in entries)
        self._note(
            None if taken else f"every layer was left alone, {largest.path!r} as {largest.reason}"
        )
        if jax.process_index() == 0:
            print(f"\n{summary(_title(fn), entries)}", file=sys.stderr, flush=True)
