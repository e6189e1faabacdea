"""The time to trace and to compile the gradient of an unscanned decoder."""

import argparse
import dataclasses
import functools
import gc
import time

import jax
from jaxtyping import PyTree

import te_plugin as te
from benchmarks.jobs.flax_models import SIZES, Sizes, job_of, shrunk
from benchmarks.timing import header, row

_RECIPES = "stock", "Float8CurrentScaling", "DelayedScaling"


def _traced(sizes: Sizes, recipe: str, tuned: bool) -> tuple[jax.stages.Traced, float]:
    """The gradient, and the CPU seconds that tracing it took."""
    job = job_of(sizes, small=False)
    loss = functools.partial(job.loss, tuned=tuned)  # type: ignore[call-arg]
    step = jax.grad(loss if recipe == "stock" else te.swap_function(loss, recipe))
    inputs: tuple[PyTree, ...] = job.params, job.frozen, job.batch
    if recipe == "DelayedScaling":
        step, inputs = te.with_scales(step), (te.init_scales(step, *inputs), *inputs)
    jax.clear_caches()
    # Or it would pay for the garbage of the traces before it.
    gc.collect()
    start = time.process_time()
    return jax.jit(step).trace(*inputs), time.process_time() - start


def tracing(args: argparse.Namespace) -> None:
    """CPU seconds to trace the gradient of `llama1b`, in a preview of an H100. It needs no GPU."""
    llama = shrunk(SIZES["llama1b"]) if args.shrunk else SIZES["llama1b"]
    header("Layers", *_RECIPES)
    for layers in args.depths or ([1] if args.shrunk else [32, 320]):
        sizes = dataclasses.replace(llama, layers=layers)
        with te.preview("h100"):
            rounds = [[_traced(sizes, name, False)[1] for name in _RECIPES] for _ in range(3)]
        row(layers, *(f"{min(times):.1f}" for times in zip(*rounds, strict=True)))


def compile_time(args: argparse.Namespace) -> None:
    """Seconds to compile the gradient of 32 layers of width 1024, under XLA's default flags."""
    jax.config.update("jax_enable_compilation_cache", False)
    sizes = Sizes(4, 1024, 32, 1024, 3072, 8, 8, 128, 256)
    # Or the first row would pay for starting the libraries.
    _traced(dataclasses.replace(shrunk(sizes), layers=1), _RECIPES[1], True)[0].lower().compile()
    header("Recipe", "Seconds")
    for recipe in _RECIPES:
        traced, _ = _traced(shrunk(sizes) if args.shrunk else sizes, recipe, True)
        start = time.perf_counter()
        traced.lower().compile()
        row(recipe, f"{time.perf_counter() - start:.1f}")
