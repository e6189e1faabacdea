"""Compiling the block, and the gradient of an unscanned decoder."""

import argparse
import functools
import time

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

import te_plugin as te
from benchmarks.steps import BlockSteps
from benchmarks.workloads import SIZES
from te_plugin.demo.job import best_attention, next_byte_loss
from te_plugin.demo.model import Decoder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="toy sizes, for a CPU")
    args = parser.parse_args()
    # The swapped block goes first, and so pays for starting the libraries.
    block = BlockSteps(SIZES["tiny" if args.rehearse else "gpt"])
    swapped, flash = block.swapped("Float8CurrentScaling"), block.linen(block.stock)
    print(f"\nblock: swapped {swapped.compile_seconds:.1f} s, flash {flash.compile_seconds:.1f} s")
    width = 64 if args.rehearse else 1024
    tokens = 16 if args.rehearse else 1024
    # A batch has one more token than the model sees, for the last target.
    seen, batch = (jax.ShapeDtypeStruct((4, n), jnp.int32) for n in (tokens, tokens + 1))
    layers = 1 if args.rehearse else 32
    print(f"\nseconds to compile {layers} layers")
    for recipe in ("stock", "Float8CurrentScaling", "DelayedScaling"):
        stock = Decoder(layers, width, 3 * width, 8, best_attention(width // 8, tokens))
        params = jax.eval_shape(stock.init, jax.random.key(0), seen)["params"]
        model = stock if recipe == "stock" else te.swap(stock, recipe)
        step = jax.grad(functools.partial(next_byte_loss, model))
        inputs: tuple[PyTree, ...] = params, batch
        if recipe == "DelayedScaling":
            step, inputs = te.with_scales(step), (te.init_scales(step, *inputs), *inputs)
        jax.clear_caches()
        traced, start = jax.jit(step).trace(*inputs), time.perf_counter()
        traced.lower().compile()
        print(f"  {recipe:22}{time.perf_counter() - start:8.1f}", flush=True)


if __name__ == "__main__":
    main()
