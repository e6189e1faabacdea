"""Settles which of cuBLASLt's algorithms a large GEMM runs on, when its call is lowered.

Only then is a shard's shape known, and a program that is merely traced never gets that far. The
choice is an attribute of the call, so JAX's compilation cache keeps it with the program.
"""

import dataclasses
import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax

from te_plugin.ops import ffi
from te_plugin.ops.attention.cudnn import asks_for_determinism
from te_plugin.ops.matmul import choices, race
from te_plugin.ops.matmul.race import FIRST_CHOICE
from te_plugin.runtime import extension, private, resolver
from te_plugin.runtime.probes import Capabilities

# About 30 microseconds on an H100. Under that, a trial would time the launches.
_MIN_FLOPS = 2**35
# Runs as the first choice does, and is not worth keeping.
_UNTIMED = "untimed"
_lock = threading.Lock()


class Problem(NamedTuple):
    """All that cuBLASLt is told of out[m, n] = lhs[m, k] rhs[n, k]^T. These are a trial's words."""

    m: int
    n: int
    k: int
    lhs: str
    rhs: str
    out: str
    lhs_mode: str
    rhs_mode: str
    bias: bool
    addend: str  # none, apart or in_place
    fast_accumulation: bool
    workspace: int

    @property
    def key(self) -> str:
        return "-".join(map(str, self))


class Gpu(NamedTuple):
    """`platform` names its model and cuBLASLt's release."""

    platform: str
    trial: Callable[..., race.Trial]


@dataclasses.dataclass(frozen=True)
class Pending(ffi.LateAttribute):
    problem: Problem
    may_time: bool


def algorithm(problem: Problem, machine: Capabilities) -> Pending | str:
    """The attribute for the GEMM's call."""
    if 2 * problem.m * problem.n * problem.k < _MIN_FLOPS or asks_for_determinism(machine):
        return FIRST_CHOICE
    return Pending(problem, may_time=machine.xla_flag("xla_gpu_autotune_level") != "0")


def local_gpu() -> Gpu | None:
    """None where a program is lowered for a GPU that is not here."""
    device, module = jax.local_devices()[0], extension.load().module
    if device.platform != "gpu" or module is None:
        return None
    ordinal = device.local_hardware_id
    return Gpu(module.gemm_platform(ordinal), functools.partial(module.GemmTrial, ordinal))


def _timed(gpu: Gpu, problem: Problem) -> str:
    def run() -> str | RuntimeError:
        try:
            return race.fastest(gpu.trial(**problem._asdict()))
        except RuntimeError as error:
            # Its traceback would keep the trial's memory.
            return error.with_traceback(None)

    # A trial sets its thread's CUDA device, and this thread may be XLA's.
    with ThreadPoolExecutor(1) as thread:
        outcome = thread.submit(run).result()
    if isinstance(outcome, str):
        return outcome
    repair = " Lower XLA_PYTHON_CLIENT_MEM_FRACTION to make room." * ("memory" in str(outcome))
    resolver.warn_once(
        f"A GEMM of M={problem.m} N={problem.n} K={problem.k} could not be timed ({outcome}), so "
        f"it runs on cuBLASLt's first choice, which may be slower.{repair}",
        _UNTIMED,
    )
    return _UNTIMED


def _agreed(key: str, propose: Callable[[], str]) -> str:
    """The first value that any process of the job proposes. No process waits for another.

    XLA hangs if the processes of a job compile programs that differ.
    """
    store = private.job_store()
    if store is None:
        return propose()
    try:
        return store.key_value_try_get(key)
    except jax.errors.JaxRuntimeError as error:
        if "NOT_FOUND" not in str(error):
            raise
    try:
        store.key_value_set(key, propose())
    except jax.errors.JaxRuntimeError as error:
        if "ALREADY_EXISTS" not in str(error):
            raise
    return store.key_value_try_get(key)


@functools.cache
def _settled(pending: Pending) -> str:
    gpu, problem = local_gpu(), pending.problem
    if gpu is None:
        return FIRST_CHOICE
    kept = choices.load(gpu.platform, problem.key)

    def propose() -> str:
        if kept is not None:
            return f"{gpu.platform}\n{kept}"
        return f"{gpu.platform}\n{_timed(gpu, problem) if pending.may_time else _UNTIMED}"

    platform, choice = _agreed(f"te_plugin/gemms/{problem.key}", propose).split("\n")
    if choice == _UNTIMED:
        return FIRST_CHOICE
    if platform == gpu.platform and choice != kept:
        choices.save(platform, problem.key, choice)
    return choice


def _lowered(pending: Pending) -> str:
    with _lock:
        return _settled(pending)


private.lower_attribute_as(Pending, _lowered)
