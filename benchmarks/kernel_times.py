"""Where a step's time goes on the GPU, by kind of kernel."""

import collections
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax

# The steps that a section wants profiled, by title.
Profiled = dict[str, Callable[[], object]]

# A kernel is of the first kind that its name matches. Only weights are cast from float32.
_KINDS = {
    "attention": "cudnn|sdpa|fmha|AttentionKernel",
    "GEMMs": "nvjet|cutlass|cublas|xmma|GroupedGemm|FusedGemm",
    "amax passes": "MeasureKernel",
    "weight casts": r"CastKernel<.*Unchanged<float>",
    "activation casts": "CastKernel<.*Activated",
    "other casts": "CastKernel",
    "transposes": "TransposeKernel",
    "activations": "ActivationKernel",
    "segment sums": "SegmentsKernel",
    "norms": "Norm(Forward|Backward)Kernel",
    "rotary": "Rotary",
    "copies": "(?i)memcpy",
    "rest": "",
}


def kind_of(kernel: str) -> str:
    return next(kind for kind, names in _KINDS.items() if re.search(names, kernel))


def kernel_ms(step: Callable[[], object], repeats: int = 5) -> dict[str, float]:
    """Each kernel's time in one step. The device rests between steps, so its clock stays high."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            for _ in range(repeats):
                jax.block_until_ready(step())
        (path,) = Path(folder).rglob("*.xplane.pb")
        profile = jax.profiler.ProfileData.from_file(str(path))
    times: dict[str, float] = collections.defaultdict(float)
    lines = (line for plane in profile.planes if "GPU" in plane.name for line in plane.lines)
    for stream in (line for line in lines if "Stream" in line.name):
        for event in stream.events:
            times[event.name] += event.duration_ns / repeats / 1e6
    return times


def print_kinds(steps: Profiled) -> None:
    if steps:
        print("\nkernel ms, by kind")
    for title, step in steps.items():
        totals = dict.fromkeys(_KINDS, 0.0)
        for kernel, ms in kernel_ms(step).items():
            totals[kind_of(kernel)] += ms
        found = ", ".join(f"{kind} {ms:.2f}" for kind, ms in totals.items() if ms)
        print(f"  {title}: {found or 'no GPU kernels'}", flush=True)
