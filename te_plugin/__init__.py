"""FP8 training for unmodified JAX models.

Names load on first use: Hydra imports this package in every app, and JAX takes a second to import.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from te_plugin import flax, ops, recipe, testing
    from te_plugin.flax.context import autocast, fp8_autocast
    from te_plugin.flax.sharding import MeshResource
    from te_plugin.probes import (
        capabilities,
        is_bf16_supported,
        is_fp8_supported,
        is_mxfp8_supported,
        is_nvfp4_supported,
    )
    from te_plugin.recipe import register_recipe
    from te_plugin.registry import register_backend, register_layer
    from te_plugin.surgery.monitoring import monitor
    from te_plugin.surgery.report import explain
    from te_plugin.surgery.scales import init_scales, with_scales
    from te_plugin.surgery.swapping import build, swap, swap_function

_HOMES = {
    "MeshResource": "flax.sharding",
    "autocast": "flax.context",
    "build": "surgery.swapping",
    "capabilities": "probes",
    "explain": "surgery.report",
    "fp8_autocast": "flax.context",
    "init_scales": "surgery.scales",
    "is_bf16_supported": "probes",
    "is_fp8_supported": "probes",
    "is_mxfp8_supported": "probes",
    "is_nvfp4_supported": "probes",
    "monitor": "surgery.monitoring",
    "register_backend": "registry",
    "register_layer": "registry",
    "register_recipe": "recipe",
    "swap": "surgery.swapping",
    "swap_function": "surgery.swapping",
    "with_scales": "surgery.scales",
}

__all__ = [
    "MeshResource",
    "autocast",
    "build",
    "capabilities",
    "explain",
    "flax",
    "fp8_autocast",
    "init_scales",
    "is_bf16_supported",
    "is_fp8_supported",
    "is_mxfp8_supported",
    "is_nvfp4_supported",
    "monitor",
    "ops",
    "recipe",
    "register_backend",
    "register_layer",
    "register_recipe",
    "swap",
    "swap_function",
    "testing",
    "with_scales",
]


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
