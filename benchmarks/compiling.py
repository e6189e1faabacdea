"""Tracing and compiling the block, and the gradient of an unscanned decoder."""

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
    parser.add_argument("--deep", action="store_true", help="also trace 320 layers")
    args = parser.parse_args()
    # The swapped block goes first, and so pays for starting the libraries.
    block = BlockSteps(SIZES["tiny" if args.rehearse else "gpt"])
    swapped, flash = block.swapped("Float8CurrentScaling"), block.linen(block.stock)
    print(f"\nblock: swapped {swapped.compile_seconds:.1f} s, flash {flash.compile_seconds:.1f} s")
    width = 64 if args.rehearse else 1024
    tokens = 16 if args.rehearse else 1024
    # A batch has one more token than the model sees, for the last target.
    seen, batch = (jax.ShapeDtypeStruct((4, n), jnp.int32) for n in (tokens, tokens + 1))
    print(f"\n{'seconds':24}{'layers':>8}{'trace':>8}{'compile':>9}")
    shallow, deep = (1, 2) if args.rehearse else (32, 320)
    cases = [(shallow, recipe) for recipe in ("stock", "Float8CurrentScaling", "DelayedScaling")]
    for layers, recipe in [*cases, *[(deep, "Float8CurrentScaling")] * args.deep]:
        stock = Decoder(layers, width, 3 * width, 8, best_attention(width // 8, tokens))
        params = jax.eval_shape(stock.init, jax.random.key(0), seen)["params"]
        model = stock if recipe == "stock" else te.swap(stock, recipe)
        step = jax.grad(functools.partial(next_byte_loss, model))
        inputs: tuple[PyTree, ...] = params, batch
        if recipe == "DelayedScaling":
            step, inputs = te.with_scales(step), (te.init_scales(step, *inputs), *inputs)
        jax.clear_caches()
        start = time.perf_counter()
        traced = jax.jit(step).trace(*inputs)
        middle, compiling = time.perf_counter(), "-"
        if layers == shallow:
            traced.lower().compile()
            compiling = f"{time.perf_counter() - middle:.1f}"
        print(f"  {recipe:22}{layers:8}{middle - start:8.1f}{compiling:>9}", flush=True)


if __name__ == "__main__":
    main()
