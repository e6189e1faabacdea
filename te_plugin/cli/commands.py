"""The commands that take a config."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, ListConfig, OmegaConf
from rich import box
from rich.console import Console
from rich.table import Table

import te_plugin as te
from te_plugin.demo import cluster, comparison, data, trainer
from te_plugin.demo.corpus import Corpus
from te_plugin.demo.job import Job
from te_plugin.demo.layout import Layout
from te_plugin.demo.loss import next_token_loss
from te_plugin.demo.timing import CompiledStep, interleaved_ms, relative_error


@contextlib.contextmanager
def _out_dir() -> Iterator[Path]:
    """The folder that Hydra made. It goes again if it stays empty, as on all but process 0."""
    folder = Path(HydraConfig.get().runtime.output_dir)
    try:
        yield folder
    finally:
        if folder != Path.cwd():
            with contextlib.suppress(OSError):
                folder.rmdir()


def train(cfg: DictConfig) -> None:
    hydra = HydraConfig.get()
    records = {"config": cfg, "hydra": {"hydra": hydra}, "overrides": hydra.overrides.task}
    files = {f".hydra/{name}.yaml": OmegaConf.to_yaml(record) for name, record in records.items()}
    with _out_dir() as folder, cluster.leaving_on_failure():
        trainer.train(cfg, folder, files)


def compare(cfg: DictConfig) -> None:
    with _out_dir() as folder:
        comparison.compare(cfg, folder)


def explain(cfg: DictConfig, preview: str | None = None) -> None:
    job = Job(cfg)
    # Outside the preview, since the model calls cuDNN itself where that is really there.
    stock = job.stock_model
    with contextlib.nullcontext() if preview is None else te.preview(preview):
        params = jax.eval_shape(lambda: job.init(stock))
        report = te.explain(job.swapped_loss(stock, cfg.te), params, job.batch_shape)
    console = Console()
    console.print(report) if console.is_terminal else print(report)


def bench(cfg: DictConfig) -> None:
    """Times the loss and its gradient, and checks each gradient against the baseline's."""
    job = Job(cfg)
    stock, given = job.stock_model, cfg.bench.recipes
    baseline = f"stock BF16, {'flash' if stock.attention == 'cudnn' else 'XLA'} attention"
    losses: dict[str, Callable[..., jax.Array]] = {
        baseline: functools.partial(next_token_loss, stock)
    }
    for recipe in given if isinstance(given, ListConfig) else [given]:
        losses[recipe] = job.swapped_loss(stock, OmegaConf.merge(cfg.te, {"recipe": recipe}))  # type: ignore[arg-type]
    corpus = Corpus(job)
    starts = data.random_starts(len(corpus), cfg.train.batch_size, job.window, cfg.train.seed, 0)
    batch, params = corpus.batch(starts, Layout()), job.init(stock)
    steps = {name: CompiledStep(jax.grad(loss), params, batch) for name, loss in losses.items()}
    times = interleaved_ms(steps, steps=5)

    table = Table("", "ms", "tokens/s", "speed-up", "gradient error", box=box.SIMPLE_HEAD)
    table.title = f"Forward and backward, {jax.devices()[0].device_kind}"
    for name, ms in times.items():
        error = relative_error(steps[name](), steps[baseline]())
        speed = f"{job.tokens_per_step / ms * 1e3:,.0f}"
        table.add_row(name, f"{ms:.2f}", speed, f"{times[baseline] / ms:.2f}x", f"{error:.3f}")
    Console().print(table)
