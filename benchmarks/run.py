"""Measures the figures of docs/performance.md.

python -m benchmarks.run                   # everything, on a GPU
python -m benchmarks.run blocks cast       # some of it
python -m benchmarks.run --rehearse        # at toy sizes, anywhere
"""

import argparse
import functools
import importlib.util
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import PyTree

import te_plugin as te
from benchmarks.attention import attention, attention_alone, softmax
from benchmarks.experts import expert_break_even, expert_layers, experts
from benchmarks.kernel_times import Profiled, print_kinds
from benchmarks.steps import RECIPES, BlockSteps, compare, peers, random_pair
from benchmarks.workloads import SIZES
from te_plugin.demo.timing import interleaved_ms, sustained_ms
from te_plugin.ops.cast.op import CAST
from te_plugin.ops.cast.op import cast as cast_op
from te_plugin.ops.cast.types import CastRequest, ScaleInputs
from te_plugin.quant.formats import Cast
from te_plugin.quant.sources import Plain


def _qwix(model: nn.Module) -> nn.Module:
    qwix = importlib.import_module("qwix")
    types = {
        "weight_qtype": jnp.float8_e4m3fn,
        "act_qtype": jnp.float8_e4m3fn,
        "bwd_qtype": jnp.float8_e5m2,
    }
    rule = qwix.QtRule(op_names=["dot_general"], disable_channelwise_axes=True, **types)
    return qwix.quantize_model(model, qwix.QtProvider([rule]))


def blocks(args: argparse.Namespace) -> Profiled:
    """The block under each recipe and written each way, beside its peers."""
    others = peers(args.peers, "PEERS")
    profiled: Profiled = {}
    for name in ["tiny"] if args.rehearse else args.sizes.split(","):
        block = BlockSteps(SIZES[name])
        steps = {"flash": block.linen(block.stock)}
        steps |= {label: block.swapped(config) for label, config in RECIPES.items()}
        try:
            from benchmarks.nnx_block import nnx_step
        except ImportError as error:
            print(f"NNX is not timed, as it does not import: {error}")
        else:
            steps["delayed fast, NNX"] = nnx_step(block, RECIPES["delayed fast"])
        steps["delayed fast, einsum"] = block.plain(RECIPES["delayed fast"])
        if args.qwix:
            steps["qwix"] = block.linen(_qwix(block.stock))
        steps |= {label: block.foreign(make(name)) for label, make in others.items()}
        compare(name, steps)
        for label in ("delayed fast", "current fast", *others):
            profiled[f"{name}, {label}"] = steps[label]
    return profiled


def meshes(args: argparse.Namespace) -> None:
    """The block with no mesh, and on each kind of mesh."""
    block = BlockSteps(SIZES["tiny" if args.rehearse else "gpt"], flash=False)
    steps = {"no mesh": block.swapped(RECIPES["delayed fast"])}
    for kind in ("Auto", "Explicit", "shard_map"):
        steps[kind] = block.on_mesh(RECIPES["delayed fast"], kind)
    compare("one device", steps, rounds=5)


def cast(args: argparse.Namespace) -> None:
    """Bytes read and written each second by the cast, and by a copy."""
    x, _ = random_pair(*((64, 128) if args.rehearse else (8192, 16384)))
    backend = CAST.choose("reference" if args.rehearse else "cuda").backend
    options: PyTree = {"rule": Cast("float8_e4m3fn"), "wanted": (CastRequest(True, True, True),)}
    both = jax.jit(lambda x, scale: cast_op(backend, Plain(x), (ScaleInputs(scale),), **options))
    runs = {
        "copy": (4, functools.partial(jax.jit(jnp.copy), x)),
        "cast": (4, functools.partial(both, x, jnp.float32(64))),
        "amax and cast": (6, functools.partial(both, x, None)),
    }
    times = interleaved_ms({name: run for name, (_, run) in runs.items()}, steps=100)
    rates = {name: size * x.size / times[name] / 1e9 for name, (size, _) in runs.items()}
    print(f"\n{x.shape} bfloat16, to both layouts and the column sums")
    for name, rate in rates.items():
        print(
            f"  {name:16}{times[name]:7.3f} ms{rate:7.2f} TB/s{rate / rates['copy']:6.0%}",
            flush=True,
        )


class _Mlp(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        h = nn.Dense(4 * x.shape[-1], dtype=x.dtype)(nn.LayerNorm(dtype=x.dtype)(x))
        return x + nn.Dense(x.shape[-1], dtype=x.dtype)(nn.gelu(h))


_COPIES = 8
# Tokens and width, on both sides of each of auto's limits.
BREAK_EVEN = {
    "Dense": [
        *[(16384, width) for width in (1024, 1280, 1536, 2048, 2560)],
        *[(4096, 1536), (1024, 2048), (2048, 2048)],
        *[(4096, 2048), (8192, 2048), (2048, 3072), (256, 4096), (512, 4096), (1024, 4096)],
    ],
    "MLP": [
        *[(16384, width) for width in (512, 640, 768, 1024, 1536)],
        *[(1024, 1024), (512, 2048)],
        *[(4096, 768), (2048, 1024), (4096, 1024), (1024, 2048), (256, 4096), (512, 4096)],
    ],
}


def break_even(args: argparse.Namespace) -> None:
    """Float8CurrentScaling against stock, for a lone square Dense and for a fused MLP."""
    print(f"\n{'':8}{'tokens':>8}{'width':>8}{'stock ms':>10}{'FP8 ms':>10}{'speed-up':>10}")
    for kind, cases in BREAK_EVEN.items():
        for tokens, width in [(32, 16)] if args.rehearse else cases:
            x, dy = random_pair(tokens, width)
            layer = nn.Dense(width, dtype=x.dtype) if kind == "Dense" else _Mlp()
            copies = [(layer.init(jax.random.key(0), x), x, dy)] * _COPIES
            models = layer, te.swap(layer, "Float8CurrentScaling")
            runs = [functools.partial(_repeated(model), copies) for model in models]
            _print_gain(f"{kind:8}{tokens:8}{width:8}", *runs)


def _repeated(model: nn.Module) -> PyTree:
    """Several steps in one program, so that Python's dispatch is not what is timed.

    XLA cannot tell that the copies of the arguments are equal, so it shares no work between them.
    """

    def step(variables: PyTree, x: jax.Array, dy: jax.Array) -> PyTree:
        y, pull_back = jax.vjp(model.apply, variables, x)
        return y, pull_back(dy)

    return jax.jit(lambda copies: [step(*copy) for copy in copies])


def _print_gain(label: str, stock: Callable[[], object], fp8: Callable[[], object]) -> None:
    runs = {"stock": stock, "fp8": fp8}
    slowest = max(sustained_ms(run, steps=1) for run in runs.values())
    steps = min(10, math.ceil(25 / slowest))
    # A short program's first dozen calls are slower, above all a swapped model's.
    for run in runs.values():
        sustained_ms(run, steps=2 * steps)
    before, after = (ms / _COPIES for ms in interleaved_ms(runs, 5, steps).values())
    print(f"{label}{before:10.3f}{after:10.3f}{before / after:10.2f}", flush=True)


def compile_time(args: argparse.Namespace) -> None:
    """In a new process with XLA's default flags, since XLA remembers what it has tuned."""
    options = ["--rehearse"] * args.rehearse
    env = {**os.environ, "XLA_FLAGS": "", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    subprocess.run([sys.executable, "-m", "benchmarks.compiling", *options], check=True, env=env)


def training(args: argparse.Namespace) -> None:
    """`te-plugin train`, each recipe in a process of its own."""
    size = ["model=tiny", "train.steps=4"] if args.rehearse else ["model=1b", "train.steps=200"]
    print(f"\n{' '.join(size):26}{'mean loss':>10}{'last 20':>10}{'tokens/s':>10}")
    for recipe in ("none", "Float8CurrentScaling", "DelayedScaling"):
        with tempfile.TemporaryDirectory() as folder:
            command = [
                "-m",
                "te_plugin.cli.main",
                "train",
                *size,
                f"te.recipe={recipe}",
                f"out_dir={folder}",
                "train.checkpoint_every=0",
            ]
            subprocess.run([sys.executable, *command], check=True, stdout=sys.stderr)
            lines = list(map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines()))
        losses = [line["loss"] for line in lines]
        speed = statistics.median(line["tokens_per_s"] for line in lines)
        means = statistics.mean(losses), statistics.mean(losses[-20:])
        print(f"  {recipe:24}{means[0]:10.4f}{means[1]:10.4f}{speed:10,.0f}", flush=True)


# The first two start processes, which need the GPU's memory before this one takes it.
SECTIONS = {
    fn.__name__: fn
    for fn in (
        training,
        compile_time,
        blocks,
        experts,
        expert_layers,
        meshes,
        attention,
        attention_alone,
        softmax,
        cast,
        break_even,
        expert_break_even,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sections", nargs="*", help=", ".join(SECTIONS))
    parser.add_argument("--rehearse", action="store_true", help="toy sizes, for a CPU")
    parser.add_argument("--sizes", default="gpt,llama,small", help="the blocks to time")
    parser.add_argument("--qwix", action="store_true", help="also time Qwix, if it is installed")
    parser.add_argument(
        "--peers",
        help="a Python file with PEERS = {label: size name -> Linen block},\n"
        "EXPERT_PEERS = {label: a function like ragged_dot} and\n"
        "SOFTMAX_PEERS = {label: a function of (logits, mask, softmax_type), scaled by 1/8}",
    )
    args = parser.parse_args()
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"no section {unknown.pop()!r}; choose from {', '.join(SECTIONS)}")
    profiled: Profiled = {}
    for name, section in SECTIONS.items():
        if name in (args.sections or SECTIONS):
            profiled |= section(args) or {}
    # Last, so that nothing is timed once the profiler has attached to the device.
    print_kinds(profiled)
    print(f"\n{jax.devices()[0].device_kind}: {te.capabilities()}")


if __name__ == "__main__":
    main()
