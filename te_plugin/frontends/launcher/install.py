"""Patches JAX and NNX. It imports neither: a program may set their variables before it does."""

import atexit
import importlib
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Self

import wrapt

from te_plugin.config import Config, Settings, parse

if TYPE_CHECKING:
    from te_plugin.frontends.launcher.gradients import Swapper

_GRADIENTS = ("grad", "value_and_grad", "vjp")
_PATCHED = {"jax": (*_GRADIENTS, "jit"), "flax.nnx": _GRADIENTS}

# The last one is in force.
_installed: list["Installation"] = []
_stock: dict[tuple[ModuleType, str], Callable[..., object]] = {}
_undo_lowerings: list[Callable[[], None]] = []


class Installation:
    """What `te.install` returns. `undo()` ends it, and so does leaving it as a context manager."""

    def __init__(self, settings: Settings, preview: str | None = None) -> None:
        self.settings, self.preview = settings, preview
        # There is none before the first gradient.
        self.swapper: Swapper | None = None
        self._lock = threading.Lock()
        _installed.append(self)
        _forget_traces()
        for module in _PATCHED:
            wrapt.register_post_import_hook(_patch, module)
        atexit.register(self._conclude)

    def get_swapper(self) -> "Swapper":
        from te_plugin.frontends.launcher.gradients import Swapper
        from te_plugin.frontends.launcher.lowering import rewrite_loops

        with self._lock:
            self.swapper = self.swapper or Swapper(self.settings, self.preview)
            if not _undo_lowerings and self in _installed:
                _undo_lowerings.append(rewrite_loops(_fall_back))
        return self.swapper

    def undo(self) -> None:
        if self in _installed:
            self.remove()
            self._conclude()

    def remove(self) -> None:
        """`undo` with no last word."""
        _installed.remove(self)
        while _stock and not _installed:
            (module, name), stock = _stock.popitem()
            setattr(module, name, stock)
        while _undo_lowerings and not _installed:
            _undo_lowerings.pop()()
        _forget_traces()
        atexit.unregister(self._conclude)

    def _conclude(self) -> None:
        why: str | None = (
            "the program took no gradient with grad, value_and_grad or vjp. One that it imported "
            "or built before te.install is not seen, and neither is one in another process"
        )
        if self.swapper:
            why = self.swapper.why_nothing_was_swapped()
        if why:
            print(f"te_plugin: nothing was swapped: {why}.", file=sys.stderr)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def _current() -> Installation | None:
    return _installed[-1] if _installed else None


def _fall_back(problem: str, instead: str) -> None:
    _installed[-1].get_swapper().fall_back(problem, instead)


def _forget_traces() -> None:
    """A jitted function would otherwise go on as it was first traced."""
    if jax := sys.modules.get("jax"):
        jax.clear_caches()


def _patch(module: ModuleType) -> None:
    installation = _current()
    if installation is None:
        return
    # Flax may be half imported now, so these two need nothing but JAX.
    transforms, steps = (
        importlib.import_module(f"{__package__}.{name}") for name in ("transforms", "steps")
    )
    for name in _PATCHED[module.__name__]:
        if (module, name) in _stock or (name == "jit" and not installation.settings.stateful):
            continue
        stock = _stock[module, name] = getattr(module, name)
        patched = (steps.patched_jit if name == "jit" else transforms.patched)(stock, _current)
        # A pickle names a function by the module where it is found.
        patched.__module__ = module.__name__
        setattr(module, name, patched)


def install(config: Config = "auto") -> Installation:
    """Swaps every function that is differentiated from now on, by JAX, NNX or Equinox.

    The plugin keeps the state of delayed scaling. A later call governs until it is undone.
    """
    return Installation(parse(config))
