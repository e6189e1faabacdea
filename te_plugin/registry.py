"""Recipe name to recipe, module type to layer, and op to back ends, each with its requirements."""

import dataclasses
import importlib.metadata
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from te_plugin.errors import UsageError, check_choice

if TYPE_CHECKING:
    from te_plugin.probes import Capabilities, Version

ENTRY_POINT_GROUP = "te_plugin"

# Requirement -> the capability it bounds from below, its name in messages, and the repair.
_MINIMUMS = {
    "compute_capability": ("compute_capability", "compute capability", "use a newer GPU"),
    "cuda": ("cuda_version", "CUDA", "update the driver, and pip install 'jax[cuda13]'"),
    "cublaslt": ("cublaslt_version", "cuBLASLt", "pip install -U nvidia-cublas"),
    "cudnn": ("cudnn_version", "cuDNN", "pip install -U nvidia-cudnn-cu13"),
    "jax": ("jax_version", "JAX", "pip install -U jax"),
}


def dotted(version: "Version | None") -> str:
    return ".".join(map(str, version)) if version else "none"


@dataclasses.dataclass(frozen=True)
class Requirements:
    """The oldest versions that will do, and whether the CUDA extension is needed."""

    compute_capability: "Version | None" = None
    cuda: "Version | None" = None
    cublaslt: "Version | None" = None
    cudnn: "Version | None" = None
    jax: "Version | None" = None
    extension: bool = False
    only_that_generation: bool = False

    @classmethod
    def of(cls, minimums: Mapping[str, Any] | None) -> "Requirements":
        for key in minimums or {}:
            check_choice("requirement", key, _MINIMUMS)
        versions: dict[str, Any] = {key: tuple(value) for key, value in (minimums or {}).items()}
        return cls(**versions)

    def unmet(self, machine: "Capabilities") -> str | None:
        """The first thing that `machine` lacks, with its repair."""
        if self.compute_capability and not machine.compute_capabilities:
            return "JAX sees no NVIDIA GPU; on a machine with one, pip install 'jax[cuda13]'"
        for key, (capability, title, repair) in _MINIMUMS.items():
            needed, found = getattr(self, key), getattr(machine, capability)
            if needed and (found or ()) < needed:
                return f"{title} {dotted(needed)} is needed and {dotted(found)} was found; {repair}"
            # A GPU that is too old comes first: no reinstall would mend that.
            if self.extension and not machine.extension_loaded:
                return machine.extension_problem
        newest, wanted = max(machine.compute_capabilities, default=()), self.compute_capability
        if self.only_that_generation and wanted and newest[:1] > wanted[:1]:
            return (
                f"only compute capability {dotted(wanted)} has it, and {dotted(newest)} was found"
            )
        return None


@dataclasses.dataclass(frozen=True)
class Backend:
    """One implementation of an op.

    `declines` gives a reason for a call that it cannot take, and `emulates` for one that it takes
    without the hardware that the call was meant for.
    """

    name: str
    run: Callable[..., Any]
    requires: Requirements = Requirements()
    declines: Callable[..., str | None] = lambda *_, **__: None
    emulates: Callable[..., str | None] = lambda *_, **__: None

    @property
    def built_in(self) -> bool:
        return self.name in ("cuda", REFERENCE)


@dataclasses.dataclass(frozen=True)
class Layer:
    """A replacement for the `__call__` of a module type."""

    call: Callable[..., Any]
    requires: Requirements


recipes: dict[str, type] = {}
layers: dict[type, Layer] = {}
# Each op's back ends, best first; its reference comes last.
backends: dict[str, list[Backend]] = {}

REFERENCE = "reference"


def add_backend(op: str, backend: Backend, *, first: bool = False) -> None:
    known = backends.setdefault(op, [])
    known[:] = [other for other in known if other.name != backend.name]
    known.insert(0 if first else len(known), backend)
    known.sort(key=lambda other: other.name == REFERENCE)


def _has_blocks(*_: Any, casts: Any = ()) -> str | None:
    blocked = any(rule.blocks for rule in casts)
    return "a registered GEMM takes one scale for each tensor" if blocked else None


def register_backend(
    op: str, name: str, fn: Callable[..., Any], *, requires: Mapping[str, Any] | None = None
) -> None:
    """Offers `fn` as the preferred implementation of `op`, which must be "gemm".

    `requires` maps `compute_capability`, `cuda`, `cublaslt`, `cudnn` and `jax` to their oldest
    acceptable versions, such as (8, 9). docs/your-stack.md gives the signature of `fn`.
    """
    check_choice("op to register a back end for", op, ["gemm"])
    if name in ("auto", "cuda", "stock", REFERENCE):
        raise UsageError(f"The back end name {name!r} is built in. Choose another.")
    add_backend(op, Backend(name, fn, Requirements.of(requires), _has_blocks), first=True)


def register_layer(
    module_type: type, layer: Callable[..., Any], *, requires: Mapping[str, Any] | None = None
) -> None:
    """Makes swapped models run `layer(module, *args, **kwargs)` for `module_type.__call__`.

    The stock code still creates the parameters. The matmuls of `layer` are quantized and fused
    like any others. `requires` is as in `register_backend`.
    """
    if not isinstance(module_type, type) or not callable(layer):
        raise UsageError("register_layer takes a Linen or NNX module class, and a function.")
    layers[module_type] = Layer(layer, Requirements.of(requires))


def backend_names() -> list[str]:
    registered = {backend.name for known in backends.values() for backend in known}
    return ["auto", *sorted(registered | {"cuda", REFERENCE})]


_plugins_lock = threading.RLock()
_plugins_started = False


def load_plugins() -> None:
    """Calls each entry point of the group `te_plugin`, once. They may use the registry."""
    global _plugins_started
    with _plugins_lock:
        if _plugins_started:
            return
        _plugins_started = True
        for entry_point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
            try:
                entry_point.load()()
            except Exception as error:
                _plugins_started = False
                raise UsageError(
                    f"The te_plugin entry point {entry_point.value!r} failed: {error!r}. "
                    "Repair or uninstall its package."
                ) from error
