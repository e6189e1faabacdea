"""What the subcommands share: the contenders, forward-and-backward steps, and tables."""

import runpy
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import jax
import jax.numpy as jnp
import yaml
from jaxtyping import Array, PyTree
from omegaconf import OmegaConf

from te_plugin.config import Config
from te_plugin.demo.timing import CompiledStep, interleaved_ms, relative_error

# FP8 gradients are about 0.1 from BF16's. A wrong one is far more.
_MAX_ERROR, _MAX_FP4_ERROR = 0.2, 0.5


def config_of(recipe: str, *fields: str) -> Config:
    """A recipe's name, and its fields as `name=value`."""
    return {"recipe": recipe} | ({recipe: OmegaConf.from_dotlist([*fields])} if fields else {})


BASELINE = "flash"
CONFIGS: dict[str, Config] = {
    "ours_bf16": "BF16",
    "ours_auto": "auto",
    "ours_current": "Float8CurrentScaling",
    "ours_current_fast": config_of("Float8CurrentScaling", "accumulation=fast"),
    "ours_current_e4m3": config_of("Float8CurrentScaling", "fp8_format=E4M3"),
    "ours_delayed_split": "DelayedScaling",
    "ours_delayed": config_of("DelayedScaling", "accumulation=fast"),
    "ours_head": yaml.safe_load(Path(__file__).with_name("ours_head.yaml").read_text()),
    "ours_rowwise": "Float8RowwiseScaling",
    "ours_block": "Float8BlockScaling",
    "ours_mxfp8": "MXFP8BlockScaling",
    "ours_nvfp4": "NVFP4BlockScaling",
}


def peers(path: str | None, name: str) -> dict[str, PyTree]:
    """The contenders that the file of `--peers` has under this name."""
    return runpy.run_path(path).get(name, {}) if path else {}


def random_pair(*shape: int) -> tuple[Array, Array]:
    """Drawn in float32: bfloat16 draws have 128 values, whose roundings do not average out."""
    first, second = jax.random.normal(jax.random.key(1), (2, *shape)).astype(jnp.bfloat16)
    return first, second


def step_of(apply: Callable[..., PyTree], params: PyTree, x: Array, dy: Array) -> CompiledStep:
    def step(params: PyTree, x: Array, dy: Array) -> PyTree:
        y, pull_back = jax.vjp(apply, params, x)
        return y, *pull_back(dy)

    return CompiledStep(step, params, x, dy)


def halves(
    fn: Callable[..., PyTree], inputs: PyTree, fixed: PyTree, dy: Array
) -> Callable[[], PyTree]:
    """`fn(*inputs, fixed)` and its gradients, compiled apart, as other layers would keep them."""
    forward = jax.jit(lambda inputs, fixed: jax.vjp(lambda *xs: fn(*xs, fixed), *inputs))
    backward = jax.jit(lambda pull_back, dy: pull_back(dy))

    def step() -> PyTree:
        y, pull_back = forward(inputs, fixed)
        return y, *backward(pull_back, dy)

    return step


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*titles: str) -> None:
    print()
    row(*titles)
    print("|---" * len(titles) + "|")


def checked_error(name: str, result: PyTree, exact: PyTree) -> float:
    """The worst of the output's and the gradients' errors. A wrong result ends the run."""
    errors = [float(relative_error(*pair)) for pair in zip(result, exact, strict=True)]
    if not all(
        error < (_MAX_FP4_ERROR if "fp4" in name.lower() else _MAX_ERROR) for error in errors
    ):
        raise SystemExit(f"{name} computes something else: its relative errors are {errors}.")
    return max(errors)


def compare(
    title: str,
    steps: Mapping[str, Callable[[], PyTree]],
    exact: PyTree = None,
    unlike: Collection[str] = (),
    flops: int = 0,
    rounds: int = 7,
    repeats: int = 15,
) -> None:
    """Prints each step's time beside the first's, and its error from `exact` or from the first.

    Those that are `unlike` it have other values by design, and need only be finite.
    """
    times, first = interleaved_ms(steps, rounds, repeats), next(iter(steps))
    exact = steps[first]() if exact is None else exact
    header(title, "ms", "Speed-up", "Error", "Temporary MiB", *["TFLOP/s"] * bool(flops))
    for name, ms in times.items():
        result, compiled = steps[name](), getattr(steps[name], "compiled", None)
        if name in unlike and not all(jnp.isfinite(x).all() for x in jax.tree.leaves(result)):
            raise SystemExit(f"{name} has results that are not finite.")
        error = "" if name in unlike else f"{checked_error(name, result, exact):.4f}"
        memory = compiled.memory_analysis().temp_size_in_bytes >> 20 if compiled else ""
        rate = [f"{flops / ms / 1e9:.0f}"] * bool(flops)
        row(name, f"{ms:.3f}", f"{times[first] / ms:.2f}", error, memory, *rate)
