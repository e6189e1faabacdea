"""Tells whether a recipe's gradient is smaller than BF16's, or only noisier.

python -m benchmarks.gradient_bias llama1b               # on a GPU with 80 GB
python -m benchmarks.gradient_bias llama1b --rehearse    # as deep, but narrow, for a CPU

The slope is that of the gradient on BF16's, so 1 is unbiased. The noise is what the slope leaves
unexplained, as a share of BF16's norm. Plain JAX always sums in float32, so the rows with fast
accumulation need a GPU.
"""

import argparse
import dataclasses
import math
from unittest import mock

import jax
import optax
from jaxtyping import Array, PyTree

import te_plugin as te
from benchmarks.whole_models import SIZES, batch_of, loss_of, model_of, random_params, shrunk
from benchmarks.whole_steps import CONFIGS
from te_plugin.config import Config
from te_plugin.demo.timing import CompiledStep
from te_plugin.recipe import Float8CurrentScaling

_GEMMS = ("forward", "input gradient", "weight gradient")


def _current(fp8_format: str, fast: tuple[str, ...] = ()) -> Config:
    accumulation = ["fast" if gemm in fast else "split" for gemm in _GEMMS]
    return Float8CurrentScaling(fp8_format=fp8_format, accumulation=accumulation)


_RECIPES: dict[str, Config] = {
    "current, E5M2 gradients": _current("HYBRID"),
    "current, E4M3 gradients": _current("E4M3"),
    "delayed": "DelayedScaling",
    "row-wise": "Float8RowwiseScaling",
    "block": "Float8BlockScaling",
}
# These run with no limit on the length of a fast sum, to show why there is one.
_UNLIMITED = {f"current, E4M3, unlimited fast {gemm}": _current("E4M3", (gemm,)) for gemm in _GEMMS}


@jax.jit
def _slope_and_noise(actual: PyTree[Array], desired: PyTree[Array]) -> tuple[Array, Array]:
    slope = optax.tree.vdot(actual, desired) / optax.tree.vdot(desired, desired)
    rest = optax.tree.add_scale(actual, -slope, desired)
    return slope, optax.tree.norm(rest) / optax.tree.norm(desired)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", choices=SIZES)
    parser.add_argument("--rehearse", action="store_true", help="toy widths, for a CPU")
    args = parser.parse_args()
    full = SIZES[args.model]
    sizes = dataclasses.replace(
        shrunk(full) if args.rehearse else full, layers=full.layers, scanned=True
    )
    model, batch = model_of(sizes, "xla"), jax.device_put(batch_of(sizes))
    params = random_params(jax.eval_shape(model.init, jax.random.key(0), batch))

    def loss(params: PyTree[Array], batch: dict[str, Array]) -> Array:
        return loss_of(model.apply(params, batch), batch)  # type: ignore[arg-type]

    def gradient(config: Config) -> PyTree[Array]:
        step = CompiledStep(jax.grad(te.swap_function(loss, config)), params, batch)
        step()  # Delayed scaling takes its scales from this step.
        return step()

    def report(configs: dict[str, Config]) -> None:
        for name, config in configs.items():
            slope, noise = _slope_and_noise(gradient(config), desired)
            print(f"{name:48}{slope:8.4f}{noise:8.4f}", flush=True)

    desired = gradient("BF16")
    print(f"{jax.devices()[0].device_kind:48}{'slope':>8}{'noise':>8}")
    report({name: CONFIGS[name](sizes) for name in ("ours_auto", "ours_head")} | _RECIPES)
    with mock.patch.dict(te.recipe._LONGEST_FAST_SUM, dgrad=math.inf, wgrad=math.inf):
        report({} if args.rehearse else _UNLIMITED)


if __name__ == "__main__":
    main()
