"""The sizes from which a recipe beats stock BF16. `auto`'s limits come from them."""

import argparse
import functools
import math

import jax
from flax import linen as nn
from jaxtyping import Array, PyTree

import te_plugin as te
from benchmarks.timing import checked_error, config_of, header, random_pair, row
from te_plugin.demo.timing import CompiledStep, interleaved_ms, sustained_ms

_COPIES = 8
# Tokens and width, on both sides of each of auto's limits.
_DENSE = [
    *[(16384, width) for width in (512, 768, 1024, 1280, 1536, 2048, 2560)],
    *[(4096, 1536), (1024, 2048), (2048, 2048)],
    *[(4096, 2048), (8192, 2048), (2048, 3072), (256, 4096), (512, 4096), (1024, 4096)],
]
_MLP = [
    *[(16384, width) for width in (512, 640, 768, 1024, 1536)],
    *[(1024, 1024), (512, 2048)],
    *[(4096, 768), (2048, 1024), (4096, 1024), (1024, 2048), (256, 4096), (512, 4096)],
]
CASES = {"residual": _DENSE, "norm": _DENSE, "mlp": _MLP}


class Projections(nn.Module):
    kind: str

    @nn.compact
    def __call__(self, x: Array, residual: Array) -> Array:
        dense, width = functools.partial(nn.Dense, dtype=x.dtype), x.shape[-1]
        if self.kind == "residual":
            return residual + dense(width)(x)
        h = nn.LayerNorm(dtype=x.dtype)(x)
        if self.kind == "norm":
            return dense(width)(h)
        return x + dense(width)(nn.gelu(dense(4 * width)(h)))


def _repeated(model: nn.Module, *args: PyTree) -> CompiledStep:
    """Several steps in one program, so that Python's dispatch is not what is timed.

    XLA cannot tell that the copies of the arguments are equal, so it shares no work between them.
    """

    def step(variables: PyTree, x: Array, residual: Array, dy: Array) -> PyTree:
        y, pull_back = jax.vjp(lambda *inputs: model.apply(*inputs, residual), variables, x)
        return y, *pull_back(dy)

    return CompiledStep(lambda copies: [step(*copy) for copy in copies], [args] * _COPIES)


def break_even(args: argparse.Namespace) -> None:
    """A recipe against stock BF16 on small layers, forward and backward.

    The layers are a lone square Dense with a residual, one that a norm feeds, and an MLP four times
    as wide.
    """
    config = config_of(*args.recipe)
    header("Layer", "Tokens", "Width", "Stock ms", "Our ms", "Speed-up", "Error")
    for kind in args.layers:
        for tokens, width in args.shapes or ([(32, 32)] if args.shrunk else CASES[kind]):
            stock, (x, dy) = Projections(kind), random_pair(tokens, width)
            inputs = jax.jit(stock.init)(jax.random.key(0), x, x), x, -x, dy
            models = {"stock": stock, "ours": te.swap(stock, config)}
            runs = {name: _repeated(model, *inputs) for name, model in models.items()}
            slowest = max(sustained_ms(run, steps=1) for run in runs.values())
            steps = min(10, math.ceil(25 / slowest))
            # A short program's first dozen calls are slower, above all a swapped model's.
            for run in runs.values():
                sustained_ms(run, steps=2 * steps)
            before, after = (ms / _COPIES for ms in interleaved_ms(runs, 5, steps).values())
            error = checked_error(args.recipe[0], runs["ours"]()[0], runs["stock"]()[0])
            row(kind, tokens, width, *(f"{x:.3f}" for x in (before, after, before / after, error)))
