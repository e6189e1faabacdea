"""Trains one model under several recipes, and keeps the results in compare.json."""

import math
import multiprocessing
import os
import statistics
import sys
import time
import traceback
import warnings
from collections.abc import Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import jax
from omegaconf import DictConfig, OmegaConf

from te_plugin.demo import cluster, comparison_report, files, run_folder, settings, trainer
from te_plugin.demo.comparison_plan import ComparisonPlan, split_name
from te_plugin.demo.corpus import Corpus
from te_plugin.demo.job import Job
from te_plugin.errors import UsageError

FORMAT = 1
Result = dict[str, Any]


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _train(cfg: DictConfig, folder: Path) -> Result:
    start = time.perf_counter()
    outcome = trainer.train(cfg, folder)
    lines = run_folder.own_lines(folder)
    return {
        "device": jax.devices()[0].device_kind,
        "jax": jax.__version__,
        "projections": outcome.projections,
        "held_out_loss": _finite(outcome.held_out_loss),
        "tokens_per_s": statistics.median(line["tokens_per_s"] for line in lines),
        "seconds": time.perf_counter() - start,
        "memory": outcome.memory,
        "skipped_steps": sum("skipped" in line for line in lines),
        "losses": [line["loss"] for line in lines],
    }


def _child(config: Any, folder: Path, parent: Connection) -> None:
    warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
    try:
        parent.send(_train(OmegaConf.create(config), folder))
    except UsageError as error:
        parent.send({"error": str(error)})
    except Exception as error:
        traceback.print_exc()
        parent.send({"error": f"{type(error).__name__}: {error}"[:500]})
    sys.stdout.flush()
    # Tearing the device's state down piece by piece takes seconds.
    os._exit(0)


def _train_apart(cfg: DictConfig, folder: Path) -> Result:
    """In a process of its own, a run has its own peak memory, and a crash ends only that run."""
    context = multiprocessing.get_context("spawn")
    results, sender = context.Pipe(duplex=False)
    config = OmegaConf.to_container(cfg, resolve=True)
    process = context.Process(target=_child, args=(config, folder, sender), daemon=True)
    process.start()
    sender.close()
    try:
        result = results.recv()
    except EOFError:
        result = None
    process.join()
    return result or {"error": f"Its process ended with status {process.exitcode}."}


def _require_comparable(
    path: Path,
    runs: Mapping[str, Result],
    plan: ComparisonPlan,
    wanted: Mapping[str, settings.Settings],
) -> None:
    """A finished run is never replaced, nor put beside runs of another model, seed or text."""
    shared = {k: v for k, v in wanted[plan.baseline].items() if not k.startswith("te.")}
    for name, run in runs.items():
        new = {**wanted.get(split_name(name)[0], shared), "train.seed": plan.seed(name)}
        if "error" not in run and (changes := settings.changes(run["settings"], new)):
            raise UsageError(
                f"{path} holds a run of {name} with other settings: "
                f"{'; '.join(changes.values())}. Name another out_dir."
            )


def _complete(cfg: DictConfig, path: Path, record: dict[str, Any]) -> list[str]:
    """Trains what the record lacks, saves it after each run, and returns the runs that failed."""
    job, plan, runs = Job(cfg), ComparisonPlan(cfg), record["runs"]
    if cluster.launch_options(cfg):
        raise UsageError(
            "compare runs in one process. Start it as one task, without distributed keys."
        )
    if not cfg.data.held_out:
        raise UsageError("data.held_out is 0. compare needs a share above 0, such as 0.05.")
    corpus = Corpus(job)
    corpus.training_size()
    wanted = {label: corpus.settings(config) for label, config in plan.contenders.items()}
    del corpus
    if record.setdefault("baseline", plan.baseline) != plan.baseline:
        raise UsageError(f"{path} has the baseline {record['baseline']}. Name another out_dir.")
    _require_comparable(path, runs, plan, wanted)
    for number, name in enumerate(plan.names, start=1):
        finished = name in runs and "error" not in runs[name]
        print(f"[{number}/{len(plan.names)}] {name}{' is finished' * finished}", flush=True)
        if not finished:
            own = {**wanted[split_name(name)[0]], "train.seed": plan.seed(name)}
            runs[name] = {"settings": own, **_train_apart(plan.config(name), path.parent / name)}
            files.write_record(path, FORMAT, record)
    return [name for name in plan.names if "error" in runs[name]]


def compare(cfg: DictConfig, out_dir: Path) -> None:
    """This process starts no JAX back end, so each run has the whole device."""
    path, failed = out_dir / "compare.json", []
    only_draws = cfg.compare.recipes == []
    if only_draws and not path.exists():
        raise UsageError(f"compare.recipes is empty, and there is no {path} to draw. Set out_dir.")
    if (out_dir / run_folder.METRICS).exists():
        raise UsageError(f"{out_dir} holds a run of te-plugin train. Name another out_dir.")
    with files.locked(out_dir):
        record = (
            files.read_record(path, FORMAT, "baseline", "runs") if path.exists() else {"runs": {}}
        )
        if not only_draws:
            failed = _complete(cfg, path, record)
        comparison_report.show(record, out_dir)
    if failed:
        raise UsageError(
            f"{', '.join(failed)} failed, and the other results are in {path}. Run the same "
            f"command with out_dir={cfg.out_dir} to try only those again."
        )
