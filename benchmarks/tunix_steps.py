"""Times Tunix's own trainer on a full fine-tune in bfloat16. It knows nothing of the plugin.

python -m benchmarks.tunix_steps --attention causal    # Tunix's fastest setting
te-plugin run --config benchmarks/ours_head.yaml -m benchmarks.tunix_steps

It needs google-tunix, and tokamax for Tunix's flash attention. The weights are random, and every
step has the same batch, so two runs print losses that can be compared.
"""

import argparse
import dataclasses
import functools
import os
import time
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array
from tunix.models.llama3 import model as llama
from tunix.models.qwen3 import model as qwen
from tunix.sft import peft_trainer, utils

_MODELS = {
    "llama3.2-1b": (llama.Llama3, llama.ModelConfig.llama3p2_1b()),
    "qwen3-1.7b": (
        qwen.Qwen3,
        dataclasses.replace(qwen.ModelConfig.qwen3_1p7b(), dtype=jnp.bfloat16),
    ),
}
_ATTENTION = {
    "plain": "Tunix's default, in plain JAX",
    "masked": "its flash attention, given the mask",
    "causal": "its flash attention with no mask, which is right only without padding",
}
_TOY = {"num_layers": 2, "vocab_size": 512, "embed_dim": 128, "hidden_dim": 256}
_WARM_UP = 4


def arguments(words: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--model", choices=_MODELS, default="llama3.2-1b")
    kinds = "\n".join(f"{name}: {what}" for name, what in _ATTENTION.items())
    parser.add_argument("--attention", choices=_ATTENTION, default="plain", help=kinds)
    parser.add_argument("--batch", type=int, default=8, help="rows in a batch")
    parser.add_argument("--length", type=int, default=2048, help="tokens in a row")
    parser.add_argument("--steps", type=int, default=16, help="how many are timed")
    parser.add_argument("--rehearse", action="store_true", help="a toy size, for a CPU")
    return parser.parse_args(words)


def model_of(args: argparse.Namespace) -> nnx.Module:
    """With weights in bfloat16, as Tunix loads the published ones."""
    build, config = _MODELS[args.model]
    flash = args.attention != "plain"
    config = dataclasses.replace(config, use_flash_attention=flash, **_TOY if args.rehearse else {})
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
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4))
    trainer = peft_trainer.PeftTrainer(
        model, optimizer, peft_trainer.TrainingConfig(eval_every_n_steps=10**6)
    )
    return trainer.with_gen_model_input_fn(
        functools.partial(_inputs, masked=args.attention != "causal")
    )


def tokens_of(args: argparse.Namespace) -> Array:
    """They follow Zipf's law, as text does. None is 0, which is padding."""
    words = _TOY["vocab_size"] if args.rehearse else _MODELS[args.model][1].vocab_size
    frequency, random = 1 / np.arange(1, words), np.random.default_rng(0)
    tokens = random.choice(words - 1, (args.batch, args.length), p=frequency / frequency.sum())
    return jnp.asarray(tokens + 1, jnp.int32)


def report(trainer: peft_trainer.PeftTrainer, args: argparse.Namespace) -> None:
    tokens, times = tokens_of(args), []

    def now() -> None:
        jax.block_until_ready(jax.tree.leaves(trainer.model))
        times.append(time.perf_counter())

    def batches() -> Iterator[Array]:
        for count in (_WARM_UP, args.steps):
            yield from [tokens] * count
            now()

    trainer.train(batches())
    ms = (times[1] - times[0]) / args.steps * 1e3
    print(f"{jax.devices()[0].device_kind}, {args.model}, {args.attention}: {ms:.1f} ms a step")
    for metric in ("loss", "grad_norm"):
        history = trainer.metrics_logger.get_metric_history("", metric, "train")
        print(f"{metric}:", *(f"{x:.3f}" for x in history))


if __name__ == "__main__":
    # XLA's Triton GEMMs take minutes to tune.
    os.environ.setdefault("XLA_FLAGS", "--xla_gpu_enable_triton_gemm=false")
    given = arguments()
    report(trainer_of(model_of(given), given), given)
