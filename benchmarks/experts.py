"""Mixtures of experts: one projection over unevenly routed tokens, and whole layers."""

import argparse
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

import te_plugin as te
from benchmarks.kernel_times import print_kernels
from benchmarks.timing import CONFIGS, compare, config_of, halves, header, peers, random_pair, row
from te_plugin.config import Config, parse
from te_plugin.demo.timing import CompiledStep, interleaved_ms

Projection = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


def _swapped(config: Config) -> Projection:
    swapped = te.swap_function(lambda p, x, sizes: jax.lax.ragged_dot(x, p["w"], sizes), config)
    return lambda x, kernel, sizes: swapped({"w": kernel}, x, sizes)


def experts(args: argparse.Namespace) -> None:
    """A swapped `ragged_dot`, beside one dense matmul of the same FLOPs."""
    tokens, k, n = (256, 32, 64) if args.shrunk else (65536, 2048, 4096)
    plain = functools.partial(te.ops.grouped_dense, recipe="BF16", backend="reference")
    contenders = {
        "one dense matmul": lambda x, kernel, _: x @ kernel[0],
        **{name: _swapped(CONFIGS[name]) for name in args.contenders},
        **peers(args.peers, "EXPERT_PEERS"),
    }
    x, dy = random_pair(tokens, k)[0], random_pair(tokens, n)[1]
    for count in (8, 64):
        rng = np.random.default_rng(0)
        sizes = jnp.array(rng.multinomial(tokens, rng.dirichlet([4.0] * count)), jnp.int32)
        inputs = (x, random_pair(count, k, n)[1]), sizes, dy
        steps = {name: halves(fn, *inputs) for name, fn in contenders.items()}
        compare(f"{count} experts", steps, halves(plain, *inputs)(), unlike=["one dense matmul"])


class LayerSizes(NamedTuple):
    tokens: int
    picks: int
    experts: int
    width: int
    hidden: int

    @property
    def flops(self) -> int:
        """Three GEMMs for each of three matrices."""
        return 18 * self.tokens * self.picks * self.width * self.hidden


_LAYERS = {
    "8 large": LayerSizes(16384, 2, 8, 4096, 14336),
    "64": LayerSizes(16384, 8, 64, 2048, 1024),
    "256 small": LayerSizes(32768, 8, 256, 2048, 512),
}


def picks_of(sizes: LayerSizes, skewed: bool) -> jax.Array:
    """If `skewed`, a random tenth of the experts get half of the picks."""
    busy = np.random.default_rng(1).permutation(sizes.experts) < max(round(sizes.experts / 10), 1)
    shares = np.where(busy, 0.5 / busy.sum(), 0.5 / (~busy).sum()) if skewed else None
    picks = np.random.default_rng(0).choice(sizes.experts, sizes[:2], p=shares)
    return jnp.asarray(picks, jnp.int32)


def layer_steps(
    sizes: LayerSizes, recipes: dict[str, Config], skewed: bool = False
) -> dict[str, CompiledStep]:
    """`te.ops.moe` and all its gradients, with bfloat16 weights, for each recipe."""
    x, dy = random_pair(sizes.tokens, sizes.width)
    gate, up = (k * sizes.width**-0.5 for k in random_pair(*sizes[2:]))
    down = random_pair(sizes.experts, sizes.hidden, sizes.width)[0] * sizes.hidden**-0.5
    weights = jax.nn.softmax(random_pair(*sizes[:2])[0].astype(jnp.float32))

    def step(recipe: PyTree, picks: jax.Array, dy: jax.Array, *arrays: jax.Array) -> object:
        layer = functools.partial(te.ops.moe, recipe=recipe, name="moe")
        y, pull_back = jax.vjp(lambda x, *rest: layer(x, picks, *rest), *arrays)
        return y, *pull_back(dy)

    arrays = picks_of(sizes, skewed), dy, x, weights, gate, up, down
    return {
        name: CompiledStep(functools.partial(step, parse(config).recipe), *arrays)
        for name, config in ({"ours_bf16": "BF16"} | recipes).items()
    }


def expert_layers(args: argparse.Namespace) -> None:
    """A whole layer of experts, from the picks on, under even and skewed routing."""
    recipes = {name: CONFIGS[name] for name in args.contenders}
    profiled: dict[str, CompiledStep] = {}
    for title, sizes in _LAYERS.items():
        sizes = LayerSizes(64, 2, sizes.experts // 4, 32, 32) if args.shrunk else sizes
        steps = layer_steps(sizes, recipes)
        compare(f"{title} experts", steps, flops=sizes.flops)
        profiled |= steps if args.kernels and title == "64" else {}
        del steps
        compare(f"{title} experts, skewed", layer_steps(sizes, recipes, True), flops=sizes.flops)
    for name, step in profiled.items():
        print_kernels(f"64 experts, {name}", step, step.compiled)


def expert_break_even(args: argparse.Namespace) -> None:
    """A recipe against BF16, for a layer of 32 experts with 4 picks for each token."""
    cases = [(rows, 2048, 1024) for rows in (256, 512, 1024, 2048)]
    cases += [(2048, 512, 512), (2048, 1024, 512), (2048, 2048, 512), (512, 4096, 4096)]
    header("Rows for each expert", "Width x hidden", "Speed-up")
    for rows, width, hidden in [(4, 32, 32)] if args.shrunk else cases:
        sizes = LayerSizes(rows * 8, 4, 32, width, hidden)
        steps = layer_steps(sizes, {"recipe": config_of(*args.recipe)})
        before, after = interleaved_ms(steps, steps=2 if args.shrunk else 30).values()
        row(rows, f"{width} x {hidden}", f"{before / after:.2f}")
