"""Tells of what a user asked for and did not get: rules, registered layers, and speed."""

import collections
import inspect
import warnings
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import TypeVar

from te_plugin.config import Rule, Settings
from te_plugin.errors import FallbackWarning, UsageError, suggestion
from te_plugin.ir.graph import Graph
from te_plugin.passes.entries import Entry, flop_counts
from te_plugin.recipe import auto
from te_plugin.runtime import private, registry, resolver

R = TypeVar("R")


def _no_effect(problem: str, settings: Settings) -> None:
    if settings.fallback == "error":
        raise UsageError(f"{problem} With fallback=warn the run would go on.")
    warnings.warn(problem, FallbackWarning, stacklevel=3)


class RuleAudit:
    """Follows the config's rules through the passes over one model."""

    def __init__(self, settings: Settings, paths: Iterable[str] = ()) -> None:
        self._settings, self._known, self._read = settings, set(paths), set[str]()
        self._open, self._has_run = list(settings.rules), False

    def know(self, paths: Iterable[str]) -> None:
        """Adds to the model's parameters."""
        self._known.update(paths)

    def record(self, read: Collection[str], obeyed: Collection[Rule]) -> None:
        """A rule is judged once all its parameters have been read: a call may run only a part."""
        self._read.update(read)
        self._has_run = True
        self._open = [rule for rule in self._open if not any(rule is each for each in obeyed)]
        for rule in [rule for rule in self._open if self._read.issuperset(self._governed(rule))]:
            self._refuse(rule)

    def close(self) -> None:
        """Judges the rest, when no more passes will come."""
        for rule in [*self._open] if self._has_run else ():
            self._refuse(rule)

    def _governed(self, rule: Rule) -> list[str]:
        return sorted(path for path in self._known if self._settings.rule_for(path) is rule)

    def _refuse(self, rule: Rule) -> None:
        if governed := self._governed(rule):
            names = ", ".join(map(repr, governed[:3])) + ", ..." * (len(governed) > 3)
            cause = (
                f"it matches only {names}, which {rule.recipe.name} cannot change. Match a "
                "projection that te.explain lists, or remove the rule."
            )
        elif any(rule.matches(path) for path in self._known):
            cause = "an earlier rule takes all that it matches. Put it before that one."
        else:
            cause = f"it matches no layer. {suggestion(rule.match, sorted(self._known))}"
        _no_effect(f"The rule {rule.match!r} has no effect: {cause}", self._settings)
        # After an error it stays open, so a call that is tried again stops again.
        self._open = [other for other in self._open if other is not rule]


def considered(call: Callable[[], R]) -> R:
    """`call()`, once a front end has looked up the registered layer. It marks the stack."""
    return call()


def check_registered_layers(graph: Graph, settings: Settings) -> None:
    """Tells if the stock code of a registered module ran, and no front end could replace it."""
    if not registry.layers:
        return
    uncallable = [
        cls for cls in registry.layers if not any("__call__" in vars(c) for c in cls.__mro__)
    ]
    # `te.register_layer` has warned of these, before it knew the config.
    if uncallable and settings.fallback == "error":
        _no_effect(
            f"The layer registered for {uncallable[0].__name__} has no effect, as that has no "
            "__call__ to replace. Register the module that calls it.",
            settings,
        )
    stock = {
        getattr(inspect.unwrap(cls.__call__), "__code__", None): cls for cls in registry.layers
    }
    missed: set[type] = set()
    for node in graph.all_nodes():
        stack = private.python_stack(node.eqn)
        if not any(code is considered.__code__ for code in stack):
            missed.update(cls for code, cls in stock.items() if any(code is each for each in stack))
    for cls in missed:
        _no_effect(
            f"The layer registered for {cls.__name__} has no effect here, and its stock code runs. "
            "Only te.swap replaces a module, and not in a subclass that has its own __call__: "
            "use te.swap on the model, or register that subclass.",
            settings,
        )


def check_share(entries: Sequence[Entry], settings: Settings, model: Hashable) -> None:
    """Warns once if most of what the config would have quantized stays as it was."""
    if settings.recipe.casts is None and not isinstance(settings.recipe, auto):
        return
    wanted = [entry for entry in entries if not entry.as_asked]
    quantized, total = flop_counts(wanted)
    if 2 * quantized < total:
        left = [entry for entry in wanted if not entry.quantized]
        # Many small layers with one cause can outweigh the largest, which is often the head.
        by_reason: collections.Counter[str] = collections.Counter()
        for entry in left:
            by_reason[entry.layer.reason] += entry.flops
        layer = max(left, key=lambda entry: (by_reason[entry.layer.reason], entry.flops)).layer
        resolver.warn_once(
            f"Only {quantized / total:.0%} of the matmuls' FLOPs are quantized, so expect little "
            f"speed-up. Much of the rest is in layers like {layer.path or '.'!r}: {layer.reason}. "
            "te.explain lists them all.",
            (settings, model, tuple(entry.layer.path for entry in entries)),
        )
