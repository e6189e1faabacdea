"""The time to trace the gradient of `llama1b`, stock and swapped. It needs no GPU."""

import argparse
import dataclasses
import gc
import time

import jax
from jaxtyping import Array, PyTree

import te_plugin as te
from benchmarks.whole_models import SIZES, batch_of, loss_of, model_of


def seconds(layers: int, recipe: str | None) -> float:
    sizes = dataclasses.replace(SIZES["llama1b"], layers=layers)
    model, batch = model_of(sizes, "xla"), batch_of(sizes)

    def loss(params: PyTree[Array], batch: dict[str, Array]) -> Array:
        return loss_of(model.apply(params, batch), batch)  # type: ignore[arg-type]

    step = jax.grad(te.swap_function(loss, recipe) if recipe else loss)
    inputs: tuple[PyTree, ...] = jax.eval_shape(model.init, jax.random.key(0), batch), batch
    if recipe == "DelayedScaling":
        step, inputs = te.with_scales(step), (te.init_scales(step, *inputs), *inputs)
    jax.clear_caches()
    # Or it would pay for the garbage of the traces before it.
    gc.collect()
    start = time.process_time()
    jax.jit(step).trace(*inputs)
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", nargs="*", type=int, default=[32, 320])
    recipes = None, "Float8CurrentScaling", "DelayedScaling"
    with te.preview("h100"):
        for layers in parser.parse_args().layers:
            rounds = [[seconds(layers, recipe) for recipe in recipes] for _ in range(3)]
            best = [min(times) for times in zip(*rounds, strict=True)]
            for recipe, each in zip(recipes, best, strict=True):
                print(
                    f"{layers:4} layers, {recipe or 'stock':21}{each:6.1f} s{each / best[0]:6.2f}x",
                    flush=True,
                )


if __name__ == "__main__":
    main()
