"""Keeps pickles loadable while modules move.

A pickle names each class and function by its module. New ones name the public module, through
`publish`. Those of format 1 name the modules of their day, which `serve_old_modules` stands in for.
"""

import importlib
import sys
import types

_ROOT = "te_plugin"

# Each old module, then the module that has its names now, then those names.
_SAME_NAMES = {
    "numerics.scaled_tensor": ("ops", "ScaledTensor"),
    "ops.activations": ("ops", "activation"),
    "ops.attending": ("ops", "attention"),
    "ops.experts": ("ops", "grouped_dense"),
    "ops.linear": ("ops", "dense"),
    "ops.norms": ("ops", "layernorm", "rmsnorm"),
    "ops.products": ("ops", "gemm", "grouped_gemm"),
    "ops.quantizing": ("ops", "quantize"),
    "ops.softmaxes": ("ops", "SoftmaxType", "is_softmax_kernel_available", "softmax"),
    "casts": ("quant.formats", "Blocks", "Cast", "Casts", "History"),
    "probes": ("runtime.probes", "Capabilities"),
    # Warning filters name it as a pickle does.
    "resolver": ("errors", "FallbackWarning"),
}
# Each old module, and where each of its names is now.
_MOVED = {
    **{old: {name: (new, name) for name in names} for old, (new, *names) in _SAME_NAMES.items()},
    "numerics": {},
    "surgery": {},
    "surgery.linen": {"swap_module": ("frontends.linen", "swap_module")},
    "surgery.nnx": {"_blank": ("frontends.nnx", "blank")},
    "surgery.rewrite": {"Swap": ("passes.driver", "Swap")},
    "surgery.swapping": {"_SwappedFunction": ("frontends.functions", "SwappedFunction")},
}


def publish(module: str, *things: object) -> None:
    """Makes pickles name these classes and functions as members of the public `module`."""
    for thing in things:
        thing.__module__ = module


class _OldModule(types.ModuleType):
    def __getattr__(self, name: str) -> object:
        moved = _MOVED[self.__name__.removeprefix(f"{_ROOT}.")]
        if name not in moved:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        module, new_name = moved[name]
        return getattr(importlib.import_module(f"{_ROOT}.{module}"), new_name)


def serve_old_modules() -> None:
    for old in _MOVED:
        name = f"{_ROOT}.{old}"
        module = sys.modules.setdefault(name, _OldModule(name))
        module.__path__ = []
