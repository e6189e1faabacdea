"""Loads the compiled CUDA extension, or says why it cannot."""

import contextlib
import ctypes
import functools
import importlib
import importlib.util
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

_MODULE = "te_plugin._cuda"


class Extension(NamedTuple):
    module: ModuleType | None
    problem: str | None


def load_library(wheel_folder: str, name: str) -> ctypes.CDLL | None:
    """A CUDA library, from NVIDIA's wheels as JAX takes it, else from the system."""
    wheels = importlib.util.find_spec("nvidia")
    roots = wheels.submodule_search_locations if wheels else None
    for path in [*(str(Path(root, wheel_folder, "lib", name)) for root in roots or ()), name]:
        with contextlib.suppress(OSError):
            return ctypes.CDLL(path)
    return None


@functools.cache
def load() -> Extension:
    if importlib.util.find_spec(_MODULE) is None:
        return Extension(
            None,
            "te_plugin was installed without its CUDA extension, as happens with no NVIDIA driver "
            "or no g++, or with TE_PLUGIN_CUDA=off; reinstall it with TE_PLUGIN_CUDA=on",
        )
    if load_library("cu13", "libcublasLt.so.13") is None:
        return Extension(None, "libcublasLt.so.13 was not found; pip install 'jax[cuda13]'")
    try:
        return Extension(importlib.import_module(_MODULE), None)
    except ImportError as error:
        return Extension(None, f"the CUDA extension did not load ({error}); reinstall te_plugin")
