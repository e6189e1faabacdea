"""scikit-build-core, told whether to compile the CUDA extension, and given the wheels to do it.

TE_PLUGIN_CUDA=on compiles it or fails, and off never does. By default it is compiled on Linux
machines that have an NVIDIA driver and g++.
"""

import ctypes.util
import os
import shutil
import sys
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import build_sdist, get_requires_for_build_sdist

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
]

_TOOLCHAIN = [
    # Handlers built with newer FFI headers stop older JAX releases from starting.
    "jaxlib==0.10.2",
    "nanobind>=2.9",
    "nvidia-cublas==13.1.*",
    "nvidia-cuda-cccl==13.0.*",
    "nvidia-cuda-crt==13.0.*",
    "nvidia-cuda-nvcc==13.0.*",
    "nvidia-cuda-runtime==13.0.*",
    "nvidia-cutlass==4.2.*",
    "nvidia-nvvm==13.0.*",
]

Settings = dict[str, Any] | None


def _compiles() -> bool:
    mode = os.environ.get("TE_PLUGIN_CUDA", "auto").lower()
    if mode not in ("auto", "on", "off"):
        raise SystemExit(f"TE_PLUGIN_CUDA is {mode!r}. Set it to on, off or auto.")
    if mode != "auto":
        return mode == "on"
    if sys.platform != "linux" or not shutil.which(os.environ.get("CXX", "g++")):
        return False
    return bool(shutil.which("nvidia-smi") or ctypes.util.find_library("cuda"))


def _configured(settings: Settings) -> Settings:
    return {"wheel.cmake": str(_compiles()).lower(), **(settings or {})}


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    tools = build.get_requires_for_build_wheel(_configured(config_settings))
    return tools + (_TOOLCHAIN if _compiles() else [])


get_requires_for_build_editable = get_requires_for_build_wheel


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    return build.build_wheel(wheel_directory, _configured(config_settings), metadata_directory)


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    return build.build_editable(wheel_directory, _configured(config_settings), metadata_directory)
