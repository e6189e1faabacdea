"""Swaps the functions that a program differentiates or jits, and tells the user what came of it."""

import contextlib
import dataclasses
import functools
import inspect
import re
import sys
import threading
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence

import jax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jaxtyping import Array, PyTree

from te_plugin.config import Settings
from te_plugin.errors import UsageError, briefly
from te_plugin.frontends import calls
from te_plugin.frontends.launcher import forward, parameters
from te_plugin.frontends.launcher.current import NO_GRADIENT
from te_plugin.frontends.launcher.higher_order import (
    holds_a_gradient,
    run_quietly,
    run_with_stock_behind,
)
from te_plugin.frontends.launcher.results import Results
from te_plugin.frontends.launcher.steps import ScaleKeeper
from te_plugin.passes import agreement, audit
from te_plugin.passes.driver import Swap
from te_plugin.passes.entries import STOCK, Entry
from te_plugin.recipe import none
from te_plugin.report.summary import summary
from te_plugin.runtime import private, resolver
from te_plugin.runtime.contexts import tracing_for
from te_plugin.runtime.nnx_types import is_nnx_object
from te_plugin.runtime.preview import preview
from te_plugin.runtime.private_jit import JitCall
from te_plugin.runtime.recording import Recorder, record, with_outputs

Function = Callable[..., PyTree]

_AGAIN = "its gradient is differentiated again, in forward mode or for a Hessian"


def _title(fn: Function) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return getattr(inspect.unwrap(fn), "__name__", type(fn).__name__)


class Swapper:
    def __init__(self, settings: Settings, gpu: str | None, stock: re.Pattern[str] | None) -> None:
        self._stock = stock
        self._settings, self._gpu, self._rules = settings, gpu, audit.RuleAudit(settings)
        self.keeper = ScaleKeeper(self.fall_back)
        # Each model has a name, which keeps its scales apart, and is reported once.
        self._names: dict[Hashable, str] = {}
        self._reported: set[str | None] = set()
        self._lock = threading.Lock()
        self._obstacle: str | None = NO_GRADIENT
        self._verdicts = agreement.Verdicts()

    def why_nothing_was_swapped(self) -> str | None:
        return self._obstacle

    def _note(self, obstacle: str | None) -> None:
        self._obstacle = self._obstacle and obstacle

    def fall_back(self, problem: str, instead: str) -> None:
        if self._settings.fallback == "error":
            raise UsageError(f"{problem}. With fallback=warn, {instead}.")
        resolver.warn_once(f"{problem}. So {instead}.")

    def _cannot_swap(self, title: str, cause: str) -> None:
        problem = f"{title} cannot be swapped: {cause}"
        self._note(problem)
        self.fall_back(problem, "it runs as it was written")

    def swapped(self, fn: Function, argnums: PyTree, has_aux: bool) -> Function:
        """For a gradient that is about to be taken. The result calls `fn` exactly once."""
        if self._obstacle == NO_GRADIENT:
            self._note("no function that was differentiated has a layer that it knows")
        if self._is_off():
            self._note("the recipe is none")
            return fn
        if private.is_being_differentiated():
            self._cannot_swap(_title(fn), _AGAIN)
            return fn

        @functools.wraps(fn, updated=())
        def swapped(*args: PyTree, **kwargs: PyTree) -> PyTree:
            given: PyTree = argnums if isinstance(argnums, Iterable) else [argnums]
            # NNX's DiffState holds the number.
            numbers = {int(getattr(each, "argnum", each)) % max(len(args), 1) for each in given}
            with self._previewing():
                return self._run(fn, numbers, has_aux, args, kwargs)

        return swapped

    def without_gradient(self, call: JitCall) -> ClosedJaxpr | None:
        """What runs in place of a jitted call's program, if it has a model outside any gradient."""
        title, swap = _title(call.fn), Swap(self._settings, is_loss=True)
        if self._is_off() or (self._stock and self._stock.search(title)):
            return None
        try:
            with self._previewing():
                done = forward.rewritten(call, swap, self._verdicts)
        except UsageError:
            raise
        except Exception as error:
            self._cannot_swap(title, f"rewriting it raised {briefly(error)}")
            return None
        if done is None:
            return None
        rules = self._settings.rules
        if rules and not any(map(self._settings.rule_for, done.paths)):
            resolver.warn_once(
                f"No rule matches a layer of {title}, which has paths such as {done.paths[0]!r}. "
                "If that is the model that is trained, pass its weights under their names."
            )
        self._report(f"{title}, where no gradient is taken", title, done.entries)
        return done.program

    def _is_off(self) -> bool:
        return isinstance(self._settings.recipe, none) and not self._settings.rules

    def _previewing(self) -> contextlib.AbstractContextManager[None]:
        return preview(self._gpu) if self._gpu else contextlib.nullcontext()

    def _name(self, model: Hashable) -> str:
        with self._lock:
            return self._names.setdefault(model, f"model_{len(self._names)}")

    def _run(
        self,
        fn: Function,
        differentiated: Collection[int],
        has_aux: bool,
        args: PyTree,
        kwargs: PyTree,
    ) -> PyTree:
        holders = parameters.arguments(fn, args, kwargs, differentiated)
        weights = parameters.weights_of([*holders, *parameters.closed_over(fn)])
        trained = parameters.trained_arrays(holders)
        has_module = any(is_nnx_object(each.tree) for each in holders)
        if not has_module and not any(array.ndim > 1 for array in trained):
            return fn(*args, **kwargs)
        title, found = _title(fn), list[Results]()
        name = self._name((title, tuple((weights.paths.get(id(x)), x.shape) for x in trained)))
        swap = Swap(dataclasses.replace(self._settings, name=name), self.keeper, True)

        def outputs(result: PyTree, recorder: Recorder) -> list[Array]:
            others = [fn, *(each.tree for each in holders if not each.differentiated)]
            found.append(results := Results(result, has_aux, (args, kwargs), others, recorder))
            return [*results.primary, *results.auxiliary, *results.stored]

        with tracing_for(swap):
            recording = record(lambda: fn(*args, **kwargs), outputs)
        results, (whole, arrays, is_eager, obstacle) = found.pop(), recording
        count = len(results.primary) + len(results.auxiliary)
        # What Python kept comes from the stock program, so that it stands in no fusion's way.
        program = with_outputs(whole, count)
        swapped = None
        if obstacle or holds_a_gradient(program):
            self._cannot_swap(
                title, obstacle or "it holds a gradient, which is differentiated again"
            )
        else:
            swapped = self._attempt(
                title, program, arrays, weights, swap, len(results.primary), is_eager
            )
        if swapped is None and is_eager:
            return results.as_run
        final = jaxpr_as_fun(program)(*arrays) if swapped is None else swapped
        primals = [private.primal_of(private.current_trace(), x) for x in arrays]
        stored = run_quietly(whole, *primals)[count:] if results.stored else []
        return results.rebuild(final, stored)

    def _attempt(
        self,
        title: str,
        program: ClosedJaxpr,
        arrays: Sequence[Array],
        weights: parameters.Weights,
        swap: Swap,
        primary: int,
        is_eager: bool,
    ) -> Sequence[Array] | None:
        """The outputs of the rewritten program, unless the stock ones must serve."""
        outputs: Sequence[Array] | None
        try:
            with agreement.during(agreement.Call(self._verdicts, trains=True)):
                rewritten = calls.rewritten_among(program, arrays, weights, swap, self._rules)
            if rewritten.graph.changed:
                tell = functools.partial(self._cannot_swap, title, _AGAIN)
                outputs = run_with_stock_behind(rewritten, program, arrays, primary, tell)
            else:
                outputs = None if is_eager else rewritten(*arrays)
        except UsageError:
            raise
        except Exception as error:
            self._cannot_swap(title, f"rewriting it raised {briefly(error)}")
            return None
        self._report(title, swap.settings.name, rewritten.entries)
        return outputs

    def _report(self, title: str, name: str | None, entries: Sequence[Entry]) -> None:
        with self._lock:
            if not entries or name in self._reported:
                return
            self._reported.add(name)
        largest = max(entries, key=lambda entry: entry.flops).layer
        taken = any(entry.layer.backend != STOCK for entry in entries)
        self._note(
            None if taken else f"every layer was left alone, {largest.path!r} as {largest.reason}"
        )
        if jax.process_index() == 0:
            print(f"\n{summary(title, entries)}", file=sys.stderr, flush=True)
