"""Tunix's own trainer on a full fine-tune in bfloat16. It knows nothing of the plugin.

It needs google-tunix, and tokamax for Tunix's flash attention. The weights are random, and every
step has the same batch, so two runs print losses that can be compared.
"""

import argparse
import dataclasses
import functools
import time
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array
from tunix.models.llama3 import model as llama
from tunix.models.qwen3 import model as qwen
from tunix.sft import peft_trainer, utils

from benchmarks.jobs.job import adamw, text

_MODELS = {
    "llama3.2-1b": (llama.Llama3, llama.ModelConfig.llama3p2_1b()),
    "qwen3-1.7b": (
        qwen.Qwen3,
        dataclasses.replace(qwen.ModelConfig.qwen3_1p7b(), dtype=jnp.bfloat16),
    ),
}
_TOY = {"num_layers": 2, "vocab_size": 512, "embed_dim": 128, "hidden_dim": 256}
_WARM_UP = 4


def model_of(args: argparse.Namespace) -> nnx.Module:
    """With weights in bfloat16, as Tunix loads the published ones."""
    build, config = _MODELS[args.model]
    flash = args.attention != "plain"
    config = dataclasses.replace(config, use_flash_attention=flash, **_TOY if args.shrunk else {})
    graph, shapes = nnx.split(nnx.eval_shape(lambda: build(config, rngs=nnx.Rngs(0))))
    keys = map(jax.random.key, range(len(jax.tree.leaves(shapes))))

    def draw(like: jax.ShapeDtypeStruct) -> Array:
        x = (
            jnp.ones(like.shape)
            if like.ndim == 1
            else jax.random.normal(next(keys), like.shape) / 50
        )
        return x.astype(jnp.bfloat16)

    return nnx.merge(graph, jax.tree.map(draw, shapes))


def _inputs(tokens: Array, *, masked: bool) -> dict[str, Array | None]:
    real = tokens != 0
    return {
        "input_tokens": tokens,
        "input_mask": real,
        "positions": utils.build_positions_from_mask(real),
        "attention_mask": utils.make_causal_attn_mask(real) if masked else None,
    }


def trainer_of(model: nnx.Module, args: argparse.Namespace) -> peft_trainer.PeftTrainer:
    trainer = peft_trainer.PeftTrainer(
        model, adamw(1e-4), peft_trainer.TrainingConfig(eval_every_n_steps=10**6)
    )
    return trainer.with_gen_model_input_fn(
        functools.partial(_inputs, masked=args.attention != "causal")
    )


def report(args: argparse.Namespace) -> None:
    trainer, times = trainer_of(model_of(args), args), []
    words = _TOY["vocab_size"] if args.shrunk else _MODELS[args.model][1].vocab_size
    # No token is 0, which is padding.
    ids = text(np.random.default_rng(0), words - 1, args.batch * args.length)["tokens"]
    tokens = jnp.asarray(ids.reshape(args.batch, -1) + 1)

    def now() -> None:
        jax.block_until_ready(jax.tree.leaves(trainer.model))
        times.append(time.perf_counter())

    def batches() -> Iterator[Array]:
        for count in (_WARM_UP, args.steps):
            yield from [tokens] * count
            now()

    trainer.train(batches())
    ms = (times[1] - times[0]) / args.steps * 1e3
    print(f"{args.model}, {args.attention}: {ms:.1f} ms a step")
    for metric in ("loss", "grad_norm"):
        history = trainer.metrics_logger.get_metric_history("", metric, "train")
        print(f"{metric}:", *(f"{x:.3f}" for x in history))
