"""Measures what FP8 adds to the held-out loss, before LoRA and after it, over paired seeds."""

import argparse
import functools
from pathlib import Path

import jax
import llama
import numpy as np
import train
import yaml
from tokenizers import Tokenizer

import te_plugin as te


def show_ratios(
    settings: llama.Tree,
    config: llama.Tree,
    params: llama.Tree,
    rows: np.ndarray,
    tokens: np.ndarray,
    rank: int,
) -> None:
    """How many tokens leave GRPO's clip after one and the same small update, in each arithmetic."""
    old = llama.new_adapters(jax.random.key(0), params, rank)
    stepped = train.lora(config, params, old, rows[None, :2])
    # A tenth of LoRA's first step is a step at GRPO's learning rate.
    new = jax.tree.map(lambda a, b: a + (b - a) / 10, old, stepped)
    for name, arithmetic in {"BF16": {"recipe": "none"}, "FP8": settings}.items():
        with te.install(arithmetic):
            score = jax.jit(functools.partial(train.log_probs, config))
            ratio = np.exp(score(params, new, tokens) - score(params, old, tokens))
        outside = (abs(ratio - 1) > train.CLIP).mean()
        print(f"outside the clip {outside:.1%}: after one update, run in {name}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("te_config", "checkpoint", "text"):
        parser.add_argument(name, type=Path)
    for name, default in {"steps": 20, "seeds": 3, "batch": 2, "length": 64, "rank": 8}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    settings = yaml.safe_load(args.te_config.read_text())
    config, params = llama.load(args.checkpoint)
    tokenizer = Tokenizer.from_file(str(args.checkpoint / "tokenizer.json"))
    rows, held_out = train.read_rows(args.text, tokenizer, args.length)

    def show(name: str, params: llama.Tree, adapters: llama.Tree) -> None:
        loss = train.held_out_loss(config, params, adapters, held_out)
        print(f"held-out loss {loss:.4f}: {name}", flush=True)

    show("pretrained, run in BF16", params, {})
    with te.install(settings):
        show("pretrained, run in FP8", params, {})
    show_ratios(settings, config, params, rows, held_out[:8], args.rank)
    for seed in range(args.seeds):
        start = llama.new_adapters(jax.random.key(seed), params, args.rank)
        batches = np.random.default_rng(seed).choice(rows, (args.steps, args.batch))
        adapters = train.lora(config, params, start, batches)
        show(f"seed {seed}, trained in BF16, run in BF16", params, adapters)
        with te.install(settings):
            adapters = train.lora(config, params, start, batches)
            show(f"seed {seed}, trained in FP8, run in FP8", params, adapters)
            show(
                f"seed {seed}, trained in FP8, merged, run in FP8",
                llama.merge(params, adapters),
                {},
            )
        show(f"seed {seed}, trained in FP8, run in BF16", params, adapters)


if __name__ == "__main__":
    main()
