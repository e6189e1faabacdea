"""One projection of a mixture of experts, over unevenly routed tokens."""

import argparse
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import te_plugin as te
from benchmarks.kernel_times import Profiled
from benchmarks.steps import MAX_ERROR, RECIPES, halves, peers, random_pair
from te_plugin.config import Config
from te_plugin.demo.timing import interleaved_ms, relative_error

Projection = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


def _swapped(config: Config) -> Projection:
    swapped = te.swap_function(lambda p, x, sizes: jax.lax.ragged_dot(x, p["w"], sizes), config)
    return lambda x, kernel, sizes: swapped({"w": kernel}, x, sizes)


def experts(args: argparse.Namespace) -> Profiled:
    """A swapped `ragged_dot`, beside one dense matmul of the same FLOPs."""
    tokens, k, n = (256, 32, 64) if args.rehearse else (65536, 2048, 4096)
    contenders = {
        "plain JAX": functools.partial(te.ops.grouped_dense, recipe="BF16", backend="reference"),
        "one dense matmul": lambda x, kernel, _: x @ kernel[0],
        "BF16": _swapped("BF16"),
        **{name: _swapped(RECIPES[name]) for name in ("current", "current fast", "block")},
        **peers(args.peers, "EXPERT_PEERS"),
    }
    x, dy = random_pair(tokens, k)[0], random_pair(tokens, n)[1]
    profiled: Profiled = {}
    for count in (8, 64):
        rng = np.random.default_rng(0)
        sizes = jnp.array(rng.multinomial(tokens, rng.dirichlet([4.0] * count)), jnp.int32)
        kernel = random_pair(count, k, n)[1]
        steps = {name: halves(fn, (x, kernel), sizes, dy) for name, fn in contenders.items()}
        exact = steps.pop("plain JAX")()
        times = interleaved_ms(steps, steps=10)
        print(f"\n{f'{count} experts':24}{'ms':>8}{'error':>8}")
        for name, step in steps.items():
            error = max(float(relative_error(*pair)) for pair in zip(step(), exact, strict=True))
            comparable = name != "one dense matmul"
            print(f"  {name:22}{times[name]:8.3f}{f'{error:.3f}' * comparable:>8}", flush=True)
            if comparable and not error < MAX_ERROR:
                raise SystemExit(f"{name} does not compute what ragged_dot does.")
        profiled |= {f"{count} experts, {name}": steps[name] for name in ("BF16", "current")}
    return profiled
