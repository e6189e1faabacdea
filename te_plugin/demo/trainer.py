"""Trains the decoder. Three lines concern FP8: `swap`, `init_scales` and `with_scales`."""

import collections
import functools
import json
import math
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import optax
from omegaconf import DictConfig
from rich import progress
from rich.console import Console

import te_plugin as te
from te_plugin.demo import data
from te_plugin.demo.job import Job, next_byte_loss


def _optimizer(train: DictConfig) -> optax.GradientTransformation:
    peak, warmup = train.learning_rate, int(train.warmup_share * train.steps)
    schedule = optax.warmup_cosine_decay_schedule(peak / 10, peak, warmup, train.steps, peak / 10)
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, b2=0.95))


def _losses(job: Job, console: Console) -> Iterator[float]:
    cfg = job.cfg
    model, optimizer = te.swap(job.stock_model, cfg.te), _optimizer(cfg.train)
    text = data.load(cfg.data.path, at_least=job.window)

    def step(state: Any, batch: jax.Array) -> tuple[Any, jax.Array]:
        params, optimizer_state = state
        loss, grads = jax.value_and_grad(functools.partial(next_byte_loss, model))(params, batch)
        updates, optimizer_state = optimizer.update(grads, optimizer_state, params)
        return (optax.apply_updates(params, updates), optimizer_state), loss

    params = job.init(model)
    report = te.explain(functools.partial(next_byte_loss, model), params, job.batch_shape)
    choices = collections.Counter(
        f"{layer.recipe} on {layer.backend}" for layer in report.layers if layer.kind == "dense"
    )
    console.print(
        f"{sum(x.size for x in jax.tree.leaves(params)) / 1e6:,.1f}M parameters, "
        f"{len(text) / 1e6:,.1f} MB of text, {jax.devices()[0].device_kind}, "
        f"{model.attention} attention\nProjections: "
        + ", ".join(f"{count} {choice}" for choice, count in choices.items())
    )
    state = params, optimizer.init(params)
    scales = te.init_scales(step, state, job.batch_shape)
    scaled_step = jax.jit(te.with_scales(step), donate_argnums=(0, 1))

    # Each loss is read once the next step is under way, so the device never waits.
    previous = None
    for number in range(cfg.train.steps):
        batch = data.batch(text, cfg.train.batch_size, job.window, cfg.train.seed, number)
        (state, loss), scales = scaled_step(scales, state, batch)
        if previous is not None:
            yield float(previous)
        previous = loss
    yield float(loss)


def train(cfg: DictConfig, out_dir: Path) -> None:
    """Appends a line to `out_dir/metrics.jsonl` for each step. A non-finite loss is null there."""
    job, console = Job(cfg), Console(highlight=False, soft_wrap=True)
    columns = (
        *progress.Progress.get_default_columns(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.fields[status]}"),
    )
    bar, metrics, speeds = (
        progress.Progress(*columns, console=console),
        out_dir / "metrics.jsonl",
        [],
    )
    task = bar.add_task("Training", total=cfg.train.steps, status="")
    last = time.perf_counter()
    try:
        for step, loss in enumerate(_losses(job, console), start=1):
            now = time.perf_counter()
            speeds.append(job.tokens_per_step / (now - last))
            last = now
            line = {
                "step": step,
                "loss": loss if math.isfinite(loss) else None,
                "tokens_per_s": speeds[-1],
            }
            with metrics.open("a") as file:
                print(json.dumps(line), file=file)
            bar.start()
            bar.update(task, advance=1, status=f"loss {loss:.3f}, {speeds[-1]:,.0f} tokens/s")
    finally:
        if speeds:
            bar.stop()
    console.print(
        f"Final loss {loss:.4f}, median {statistics.median(speeds):,.0f} tokens/s: {metrics}"
    )
