"""One layer of the Flax jobs' decoder, forward and backward."""

import argparse
import dataclasses

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, PyTree

import te_plugin as te
from benchmarks.jobs.flax_models import Attention, Layer, Sizes, flash, shrunk
from benchmarks.kernel_times import print_kernels
from benchmarks.timing import BASELINE, CONFIGS, compare, header, peers, random_pair, row, step_of
from te_plugin.demo.timing import CompiledStep

BLOCKS = {
    "gpt": Sizes(4, 2048, 1, 4096, 16384, 32, 32, 128, gpt=True),
    "llama": Sizes(2, 4096, 1, 4096, 14336, 32, 8, 128),
    "small": Sizes(16, 1024, 1, 1024, 4096, 16, 16, 64, gpt=True),
}


class Block(nn.Module):
    sizes: Sizes
    attention: Attention

    @nn.compact
    def __call__(self, x: Array) -> Array:
        s, positions = self.sizes, jnp.arange(self.sizes.seq)[None]
        return Layer(s, self.attention, s.seq)(x, positions, jnp.zeros_like(positions))


class Steps:
    """Steps of the block at one size, all on the same inputs and parameters."""

    def __init__(self, sizes: Sizes, small: bool) -> None:
        s = self.sizes = shrunk(sizes) if small else sizes
        self.x, self.dy = random_pair(s.batch, s.seq, s.width)
        self.params = jax.jit(Block(s, "xla").init)(jax.random.key(0), self.x)

    def of(self, attention: Attention, contender: str | None = None) -> CompiledStep:
        stock = Block(self.sizes, attention)
        model = te.swap(stock, CONFIGS[contender]) if contender else stock
        return step_of(model.apply, self.params, self.x, self.dy)

    def foreign(self, model: nn.Module) -> CompiledStep:
        """A block with variables of its own."""
        return step_of(model.apply, jax.jit(model.init)(jax.random.key(0), self.x), self.x, self.dy)

    def on_mesh(self, contender: str, kind: str) -> CompiledStep:
        axis_type = getattr(jax.sharding.AxisType, kind, jax.sharding.AxisType.Auto)
        mesh = jax.make_mesh((1,), ("data",), (axis_type,))
        apply: PyTree = te.swap(Block(self.sizes, "xla"), CONFIGS[contender]).apply
        specs = jax.P(), jax.P("data"), jax.P("data")
        if kind == "shard_map":
            apply = jax.shard_map(apply, mesh=mesh, in_specs=specs[:2], out_specs=specs[2])
        shardings = tuple(jax.NamedSharding(mesh, spec) for spec in specs)
        with jax.set_mesh(mesh):
            return step_of(apply, *jax.device_put((self.params, self.x, self.dy), shardings))


def blocks(args: argparse.Namespace) -> None:
    """A block that calls flash attention itself, under each recipe and beside its peers."""
    others = peers(args.peers, "PEERS")
    profiled: dict[str, CompiledStep] = {}
    for size in args.sizes:
        block = Steps(BLOCKS[size], args.shrunk)
        steps = {BASELINE: block.of(flash())}
        steps |= {name: block.of(flash(), name) for name in args.contenders}
        steps |= {name: block.foreign(make(size)) for name, make in others.items()}
        compare(size, steps, unlike=others)
        profiled |= {f"{size}, {name}": steps[name] for name in steps if args.kernels}
    # Last, so that nothing is timed once the profiler has attached to the device.
    for title, step in profiled.items():
        print_kernels(title, step, step.compiled)


def meshes(args: argparse.Namespace) -> None:
    """A block with no mesh, and on each kind of mesh of one device."""
    block = Steps(BLOCKS["gpt"], args.shrunk)
    for name in args.contenders:
        steps = {kind: block.on_mesh(name, kind) for kind in ("Auto", "Explicit", "shard_map")}
        compare(name, {"no mesh": block.of("xla", name), **steps})


def attention(args: argparse.Namespace) -> None:
    """A block that writes the whole score matrix, before and after swapping."""
    for size in args.sizes:
        block = Steps(BLOCKS[size], args.shrunk)
        steps = {"stock": block.of("xla"), BASELINE: block.of(flash())}
        for name in args.contenders:
            steps |= {name: block.of("xla", name), f"{name}, on cuDNN": block.of(flash(), name)}
        compare(size, steps)
    header("Tokens in one `gpt` sequence, under BF16", "Temporary MiB")
    for tokens in [32] if args.shrunk else [2048, 8192, 20480]:
        block = Steps(dataclasses.replace(BLOCKS["gpt"], batch=1, seq=tokens), args.shrunk)
        row(tokens, f"{block.of('xla', 'ours_bf16').temporary_mib:.0f}")
