"""The figures for swapped attention and the fused softmax."""

import argparse
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import te_plugin as te
from benchmarks.steps import BlockSteps, compare, random_pair
from benchmarks.workloads import SIZES, LinenBlock, ModuleBlock
from te_plugin.demo.timing import CompiledStep, interleaved_ms, relative_error
from te_plugin.ops import SoftmaxType

CURRENT = "Float8CurrentScaling"


def attention(args: argparse.Namespace) -> None:
    """Blocks that write the whole score matrix, before and after swapping."""
    for name in ["tiny"] if args.rehearse else ["gpt", "llama"]:
        block = BlockSteps(SIZES[name])
        stock = LinenBlock(block.size, flash=False)
        steps = {
            "stock": block.linen(stock),
            "flash": block.linen(block.stock),
            "stock, BF16": block.linen(te.swap(stock, "BF16")),
            "flash, current": block.swapped(CURRENT),
            "stock, current": block.linen(te.swap(stock, CURRENT)),
        }
        compare(name, steps, rounds=5)
        if name != "llama":
            module = ModuleBlock(block.size)
            pair = {"stock": module, "stock, current": te.swap(module, CURRENT)}
            compare(
                f"{name}, Flax's module", {k: block.foreign(v) for k, v in pair.items()}, rounds=5
            )

    print(f"\n{'one sequence, BF16':24}{'tokens':>8}{'temp MiB':>10}")
    for tokens in [32] if args.rehearse else [2048, 8192, 20480]:
        size = dataclasses.replace(
            SIZES["tiny" if args.rehearse else "gpt"], batch=1, tokens=tokens
        )
        swapped = te.swap(LinenBlock(size, flash=False), "BF16")
        step: CompiledStep = BlockSteps(size).linen(swapped)
        print(f"{'':24}{tokens:8}{step.temporary_mib:10.0f}", flush=True)


def _halves(fn: Callable[..., Any], logits: jax.Array, mask: Any, dy: jax.Array) -> Any:
    """They are compiled apart, as a model's other layers would keep them."""
    forward = jax.jit(lambda logits, mask: jax.vjp(lambda x: fn(x, mask), logits))
    backward = jax.jit(lambda pull_back, dy: pull_back(dy))
    return lambda: backward(forward(logits, mask)[1], dy)


def softmax(args: argparse.Namespace) -> None:
    """The kernels against the same op in plain JAX, which also saves only its output."""
    shapes = [(32, 16, 512, 512), (2, 32, 2048, 2048), (4, 8, 256, 16384)]
    print(f"\n{'softmax, ms':30}{'keys':>6}{'XLA':>8}{'kernel':>8}{'error':>8}")
    for shape in [(2, 2, 16, 16)] if args.rehearse else shapes:
        logits, dy = random_pair(*shape)
        hidden = jax.random.bernoulli(jax.random.key(0), shape=(shape[0], 1, *shape[2:]))
        for kind in SoftmaxType:
            mask = hidden.astype(jnp.uint8) if kind is SoftmaxType.SCALED_MASKED else None
            op = functools.partial(te.ops.softmax, scale_factor=0.125, softmax_type=kind)
            runs = {
                backend: _halves(functools.partial(op, backend=backend), logits, mask, dy)
                for backend in ("reference", "auto")
            }
            times, error = interleaved_ms(runs), relative_error(runs["auto"](), runs["reference"]())
            figures = f"{times['reference']:8.2f}{times['auto']:8.2f}{error:8.4f}"
            print(f"  {kind.name:28}{shape[3]:6}{figures}", flush=True)
