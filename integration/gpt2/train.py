"""Trains GPT-2 124M from scratch in plain Linen, and prints each step's loss.

It knows nothing of te_plugin. Run it with `python`, or with `te-plugin run`.
"""

import argparse
import functools
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

WORDS, WIDTH, HEADS = 50257, 768, 12
INIT = nn.initializers.normal(0.02)
Dense = functools.partial(nn.Dense, dtype=jnp.bfloat16, kernel_init=INIT)
Norm = functools.partial(nn.LayerNorm, dtype=jnp.bfloat16, epsilon=1e-5)
Embed = functools.partial(nn.Embed, features=WIDTH, dtype=jnp.bfloat16, embedding_init=INIT)


class Block(nn.Module):
    layers: int

    @nn.compact
    def __call__(self, x):
        Residual = functools.partial(  # noqa: N806
            Dense, WIDTH, kernel_init=nn.initializers.normal(0.02 / (2 * self.layers) ** 0.5)
        )
        qkv = Dense(3 * WIDTH, name="c_attn")(Norm(name="ln_1")(x))
        q, k, v = (part.reshape(*x.shape[:2], HEADS, -1) for part in jnp.split(qkv, 3, -1))
        y = nn.dot_product_attention(q, k, v, mask=nn.make_causal_mask(x[..., 0]))
        x = x + Residual(name="attn_proj")(y.reshape(x.shape))
        y = nn.gelu(Dense(4 * WIDTH, name="c_fc")(Norm(name="ln_2")(x)))
        return x + Residual(name="mlp_proj")(y)


class GPT2(nn.Module):
    layers: int

    @nn.compact
    def __call__(self, tokens):
        words = Embed(WORDS, name="wte")
        x = words(tokens) + Embed(1024, name="wpe")(jnp.arange(tokens.shape[1]))
        for i in range(self.layers):
            x = Block(self.layers, name=f"h_{i}")(x)
        return words.attend(Norm(name="ln_f")(x)).astype(jnp.float32)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokens", help="the file that tokens.py wrote")
    for name, default in {"steps": 200, "batch": 8, "length": 1024, "layers": 12}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    text, model = np.load(args.tokens), GPT2(args.layers)
    rate = optax.warmup_cosine_decay_schedule(0, 4e-4, args.steps // 5, args.steps, 4e-5)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(rate, b2=0.95))

    def loss_fn(params, rows):
        logits = model.apply(params, rows[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:]).mean()

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, rows):
        loss, gradient = jax.value_and_grad(loss_fn)(params, rows)
        updates, state = optimizer.update(gradient, state, params)
        return optax.apply_updates(params, updates), state, loss

    params = jax.jit(model.init)(jax.random.key(0), jnp.zeros((1, 1), jnp.int32))
    state, rng, times = jax.jit(optimizer.init)(params), np.random.default_rng(0), []
    for i in range(args.steps):
        starts, began = rng.integers(len(text) - args.length, size=args.batch), time.perf_counter()
        rows = np.int32(text[starts[:, None] + np.arange(args.length + 1)])
        params, state, loss = step(params, state, rows)
        print(f"step {i + 1} loss {float(loss):.4f}", flush=True)
        times.append(time.perf_counter() - began)
    size = optax.tree.size(params) / 1e6
    print(f"{size:.0f}M parameters, {np.median(times) * 1e3:.1f} ms a step", file=sys.stderr)


if __name__ == "__main__":
    main()
