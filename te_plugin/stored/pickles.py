"""Keeps pickles loadable while modules move.

A pickle names each class and function by its module. New ones name the public module, through
`publish`. Those of format 1 name the modules of their day, which `FormatOne` stands in for.
"""

import functools
import importlib
import importlib.abc
import types
from importlib.machinery import ModuleSpec

_ROOT = "te_plugin"


def _ops(*names: str) -> dict[str, str]:
    return {name: f"ops:{name}" for name in names}


# Each module that a swapped model's pickle may name, and where each of its names is now.
_MOVED = {
    "numerics": {},
    "numerics.scaled_tensor": _ops("ScaledTensor"),
    "ops.activations": _ops("activation"),
    "ops.attending": _ops("attention"),
    "ops.experts": _ops("grouped_dense"),
    "ops.linear": _ops("dense"),
    "ops.norms": _ops("layernorm", "rmsnorm"),
    "ops.products": _ops("gemm", "grouped_gemm"),
    "ops.quantizing": _ops("quantize"),
    "ops.softmaxes": _ops("SoftmaxType", "softmax"),
    "surgery": {},
    "surgery.linen": {"swap_module": "frontends.linen:swap_module"},
    "surgery.nnx": {"_blank": "frontends.nnx:blank"},
    "surgery.rewrite": {"Swap": "passes.driver:Swap"},
    "surgery.swapping": {"_SwappedFunction": "frontends.functions:SwappedFunction"},
}


def publish(module: str, *things: object) -> None:
    """Makes pickles name these classes and functions as members of the public `module`."""
    for thing in things:
        thing.__module__ = module


def _moved(old: str, name: str) -> object:
    if name not in _MOVED[old]:
        raise AttributeError(f"module '{_ROOT}.{old}' has no attribute {name!r}")
    module, _, member = _MOVED[old][name].partition(":")
    return getattr(importlib.import_module(f"{_ROOT}.{module}"), member)


class FormatOne(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """It is the last of Python's finders, so it is asked only for a module that does not exist."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:  # type: ignore[override]
        root, _dot, old = name.partition(".")
        return ModuleSpec(name, self, is_package=True) if root == _ROOT and old in _MOVED else None

    def exec_module(self, module: types.ModuleType) -> None:
        vars(module)["__getattr__"] = functools.partial(_moved, module.__name__.partition(".")[2])
