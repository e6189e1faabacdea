"""The figures for swapped attention and the fused softmax."""

import argparse
import dataclasses
import functools

import jax
import jax.numpy as jnp

import te_plugin as te
from benchmarks import whole_models
from benchmarks.steps import BlockSteps, compare, halves, peers, random_pair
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


def attention_alone(args: argparse.Namespace) -> None:
    """One layer's attention of the whole models, forward and backward, against cuDNN's."""
    print(f"\n{'attention alone, ms':34}{'cuDNN':>8}{'ours':>8}")
    for name, window in ("qwen_packed", None), ("gemma2", None), ("gemma2", 4096):
        s = whole_models.SIZES[name]
        s = whole_models.shrunk(s) if args.rehearse else s
        query, dy = random_pair(s.batch, s.seq, s.heads, s.head_dim)
        operands = [query, *random_pair(s.batch, s.seq, s.kv_heads, s.head_dim)]
        ids = jnp.asarray(whole_models.batch_of(s)["documents"])
        contenders = [by_hand] * (jax.default_backend() == "gpu") + [by_us]
        runs = {
            fn.__name__: halves(functools.partial(fn, s, window), operands, ids, dy)
            for fn in contenders
        }
        figures = "".join(f"{ms:8.2f}" for ms in interleaved_ms(runs, steps=40).values())
        print(f"  {name + f', window of {window}' * bool(window):32}{figures}", flush=True)


def by_hand(s: whole_models.Sizes, window: int | None, *arrays: jax.Array) -> jax.Array:
    """Packed documents go as offsets. JAX gives cuDNN no soft cap, so that is left out."""
    if s.packed:
        return whole_models.packed_attention(*arrays)
    reach = (window - 1, 0) if window else None
    return jax.nn.dot_product_attention(
        *arrays[:3], is_causal=True, local_window_size=reach, implementation="cudnn"
    )


def by_us(s: whole_models.Sizes, window: int | None, *arrays: jax.Array) -> jax.Array:
    ids, cap = arrays[3] if s.packed else None, 50.0 if s.gemma else None
    return te.ops.attention(*arrays[:3], causal=True, window=window, segment_ids=ids, soft_cap=cap)


def softmax(args: argparse.Namespace) -> None:
    """The kernels against the same op in plain JAX, which also saves only its output."""
    shapes = [(32, 16, 512, 512), (2, 32, 2048, 2048), (4, 8, 256, 16384)]
    ours = functools.partial(te.ops.softmax, scale_factor=0.125)
    contenders = {"XLA": functools.partial(ours, backend="reference"), "kernel": ours}
    contenders |= peers(args.peers, "SOFTMAX_PEERS")
    titles = "".join(f"{title:>8}" for title in [*contenders, "error"])
    print(f"\n{'softmax, ms':30}{'keys':>6}{titles}")
    for shape in [(2, 2, 16, 16)] if args.rehearse else shapes:
        logits, dy = random_pair(*shape)
        hidden = jax.random.bernoulli(jax.random.key(0), shape=(shape[0], 1, *shape[2:]))
        for kind in SoftmaxType:
            if kind is SoftmaxType.SCALED_UPPER_TRIANG_MASKED and shape[2] != shape[3]:
                continue
            mask = hidden.astype(jnp.uint8) if kind is SoftmaxType.SCALED_MASKED else None
            runs = {
                name: halves(functools.partial(fn, softmax_type=kind), [logits], mask, dy)
                for name, fn in contenders.items()
            }
            times, exact = interleaved_ms(runs), runs["XLA"]()
            error = max(float(relative_error(run(), exact)) for run in runs.values())
            figures = "".join(f"{ms:8.2f}" for ms in times.values())
            print(f"  {kind.name:28}{shape[3]:6}{figures}{error:8.4f}", flush=True)
