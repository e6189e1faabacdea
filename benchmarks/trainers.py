"""Whole trainers: the demo's, and Tunix's."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.timing import header, row


def training(args: argparse.Namespace) -> None:
    """`te-plugin train`, with each recipe in a process of its own."""
    size = ["model=tiny", "train.steps=4"] if args.shrunk else ["model=1b", "train.steps=200"]
    train = [sys.executable, "-m", "te_plugin.cli.main", "train", *size, "train.checkpoint_every=0"]
    header(" ".join(size), "Mean loss", "Last 20 steps", "Tokens a second")
    for recipe in ("none", "Float8CurrentScaling", "DelayedScaling"):
        with tempfile.TemporaryDirectory() as folder:
            command = [*train, f"te.recipe={recipe}", f"out_dir={folder}"]
            subprocess.run(command, check=True, stdout=sys.stderr)
            lines = list(map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines()))
        losses = [line["loss"] for line in lines]
        speed = statistics.median(line["tokens_per_s"] for line in lines)
        means = (f"{statistics.mean(part):.4f}" for part in (losses, losses[-20:]))
        row(recipe, *means, f"{speed:,.0f}")


def tunix(args: argparse.Namespace) -> None:
    """Tunix's own trainer on a full fine-tune. Start it with `te-plugin run` to time the plugin.

    It needs google-tunix, and tokamax for Tunix's flash attention.
    """
    from benchmarks import tunix_steps

    tunix_steps.report(args)
