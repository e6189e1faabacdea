"""Forward-and-backward steps for the workloads, and a table of their times."""

import functools
import runpy
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import PyTree

import te_plugin as te
from benchmarks.workloads import LinenBlock, Size, plain_block
from te_plugin.config import Config
from te_plugin.demo.timing import CompiledStep, interleaved_ms, relative_error

# FP8 gradients are about 0.1 from BF16's. A wrong one is far more.
MAX_ERROR, MAX_FP4_ERROR = 0.2, 0.5

RECIPES: dict[str, Config] = {
    "auto": "auto",
    "current": "Float8CurrentScaling",
    "current fast": te.recipe.Float8CurrentScaling(accumulation="fast"),
    "delayed": "DelayedScaling",
    "delayed fast": te.recipe.DelayedScaling(accumulation="fast"),
    "row-wise": "Float8RowwiseScaling",
    "block": "Float8BlockScaling",
    "MXFP8": "MXFP8BlockScaling",
    "NVFP4": "NVFP4BlockScaling",
}


def random_pair(*shape: int) -> tuple[jax.Array, jax.Array]:
    """Drawn in float32: bfloat16 draws have 128 values, whose roundings do not average out."""
    first, second = jax.random.normal(jax.random.key(1), (2, *shape)).astype(jnp.bfloat16)
    return first, second


def step_of(
    apply: Callable[..., PyTree], params: PyTree, x: jax.Array, dy: jax.Array
) -> CompiledStep:
    def step(params: PyTree, x: jax.Array, dy: jax.Array) -> PyTree:
        y, pull_back = jax.vjp(apply, params, x)
        return y, *pull_back(dy)

    return CompiledStep(step, params, x, dy)


def halves(
    fn: Callable[..., PyTree], inputs: PyTree, fixed: PyTree, dy: jax.Array
) -> Callable[[], PyTree]:
    """`fn(*inputs, fixed)` and its gradients, compiled apart, as other layers would keep them."""
    forward = jax.jit(lambda inputs, fixed: jax.vjp(lambda *xs: fn(*xs, fixed), *inputs))
    backward = jax.jit(lambda pull_back, dy: pull_back(dy))

    def step() -> PyTree:
        y, pull_back = forward(inputs, fixed)
        return y, *backward(pull_back, dy)

    return step


def peers(path: str | None, name: str) -> dict[str, PyTree]:
    """The contenders that the file of `--peers` has under this name."""
    return runpy.run_path(path).get(name, {}) if path else {}


class BlockSteps:
    """Steps of the block at one size, all on the same inputs and parameters."""

    def __init__(self, size: Size, flash: bool = True) -> None:
        self.size, self.stock = size, LinenBlock(size, flash)
        self.x, self.dy = random_pair(size.batch, size.tokens, size.width)
        self.params = self.stock.init(jax.random.key(0), self.x)["params"]

    def linen(self, model: nn.Module) -> CompiledStep:
        return step_of(lambda p, x: model.apply({"params": p}, x), self.params, self.x, self.dy)

    def swapped(self, config: Config) -> CompiledStep:
        return self.linen(te.swap(self.stock, config))

    def plain(self, config: Config) -> CompiledStep:
        apply = te.swap_function(functools.partial(plain_block, self.size), config)
        return step_of(apply, self.params, self.x, self.dy)

    def on_mesh(self, config: Config, kind: str) -> CompiledStep:
        """On a mesh of one device: "Auto", "Explicit" or "shard_map"."""
        axis_type = getattr(jax.sharding.AxisType, kind, jax.sharding.AxisType.Auto)
        mesh, model = jax.make_mesh((1,), ("data",), (axis_type,)), te.swap(self.stock, config)
        specs = jax.P(), jax.P("data"), jax.P("data")

        def apply(params: PyTree, x: jax.Array) -> PyTree:
            return model.apply({"params": params}, x)

        shardings = tuple(jax.NamedSharding(mesh, spec) for spec in specs)
        by_shard = jax.shard_map(apply, mesh=mesh, in_specs=specs[:2], out_specs=specs[2])
        with jax.set_mesh(mesh):
            arrays = jax.device_put((self.params, self.x, self.dy), shardings)
            return step_of(by_shard if kind == "shard_map" else apply, *arrays)

    def foreign(self, model: nn.Module) -> CompiledStep:
        """A block with variables of its own."""
        return step_of(model.apply, jax.jit(model.init)(jax.random.key(0), self.x), self.x, self.dy)


def _error(result: PyTree, baseline: PyTree) -> float | None:
    """The worst of the output's and the gradients' errors, where the two can be compared."""
    if result[1].keys() != baseline[1].keys():
        assert all(jnp.isfinite(x).all() for x in jax.tree.leaves(result[::2]))
        return None
    return max(float(relative_error(*pair)) for pair in zip(result, baseline, strict=True))


def compare(title: str, steps: Mapping[str, CompiledStep], rounds: int = 7) -> dict[str, float]:
    """Prints each step's time and error against the first."""
    times, first = interleaved_ms(steps, rounds), next(iter(steps))
    print(f"\n{title:24}{'ms':>8}{'speed-up':>10}{'error':>8}{'temp MiB':>10}{'compile s':>11}")
    for name, step in steps.items():
        error = _error(step(), steps[first]())
        print(
            f"  {name:22}{times[name]:8.3f}{times[first] / times[name]:9.3f}x"
            f"{'-' if error is None else f'{error:.3f}':>8}"
            f"{step.temporary_mib:10.0f}{step.compile_seconds:11.1f}",
            flush=True,
        )
        if error is not None and not error < (MAX_FP4_ERROR if "FP4" in name else MAX_ERROR):
            raise SystemExit(f"{name} does not compute what {first} does.")
    return times
