"""Trains the decoder: starts or resumes a run, takes its steps, and saves it."""

import collections
import contextlib
import dataclasses
import math
import statistics
from collections.abc import Mapping
from pathlib import Path

import jax
from omegaconf import DictConfig, OmegaConf

from te_plugin.demo import checkpoints, cluster, data, files, log, memory, run_folder, settings
from te_plugin.demo.checkpoints import Checkpoint
from te_plugin.demo.corpus import Corpus
from te_plugin.demo.job import Job
from te_plugin.demo.layout import Layout
from te_plugin.demo.stepper import State, Stepper
from te_plugin.errors import UsageError

_HELD_OUT_BATCHES = 32


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What one call of `train` did. `memory` has a reading early in it and one at its end."""

    lines: list[run_folder.Line]
    held_out_loss: float | None
    memory: list[dict[str, float | None]]
    projections: dict[str, int]


class _Run:
    """Making one checks the config and the text, and writes nothing."""

    def __init__(self, cfg: DictConfig, folder: Path, begun_raw: str | None) -> None:
        self.cfg, self.folder, self.job = cfg, folder, Job(cfg)
        self.layout = Layout.of(cfg.mesh)
        self.corpus = Corpus(self.job, begun_raw)
        self.training_size = self.corpus.training_size()
        self.settings = self.corpus.settings(cfg)

    def introduce(self, stepper: Stepper) -> dict[str, int]:
        projections = collections.Counter(
            f"{layer.recipe} on {layer.backend}"
            for layer in stepper.report.layers
            if layer.kind in ("dense", "ragged_dot")
        )
        count = sum(x.size for x in jax.tree.leaves(stepper.shapes["params"]))
        log.say(
            f"{count / 1e6:,.1f}M parameters, {self.corpus}, "
            f"{jax.devices()[0].device_kind}, {self.job.stock_model.attention} attention\n"
            f"Projections: {', '.join(f'{n} {choice}' for choice, n in projections.items())}"
        )
        if mesh := self.layout.mesh:
            sizes = ", ".join(f"{axis}={size}" for axis, size in mesh.shape.items())
            log.say(f"Mesh: {sizes}, in {jax.process_count()} process(es)")
        return dict(projections)

    def restore(self, stepper: Stepper, checkpoint: Checkpoint) -> State:
        changes = settings.changes(checkpoint.settings, self.settings)
        wanted, saved = bool(stepper.shapes["scales"]), (checkpoint.path / "scales").exists()
        same_recipe = not any(key.startswith("te.") for key in changes)
        parts = ["params", "optimizer", *(["scales"] if wanted and same_recipe else [])]
        state = {part: checkpoint.restore(part, stepper.shapes[part]) for part in parts}
        log.say(f"Resumed from step {checkpoint.step}: {checkpoint.path}")
        if changes:
            log.say(f"Changed: {'; '.join(changes.values())}.")
        if not same_recipe:
            reset = "the scale state" if wanted or saved else "nothing, as there is no scale state"
            log.say(f"Reset {reset}. Kept the parameters, the optimizer and the data position.")
        return state if "scales" in state else {**state, "scales": stepper.new_scales()}

    def claim(self, start: run_folder.Start, records: Mapping[str, str]) -> None:
        every, out_dir = self.cfg.train.checkpoint_every, str(self.cfg.out_dir)
        for notice in run_folder.claim(
            self.folder, start, self.settings, every, self.corpus.is_raw
        ):
            log.warn(notice)
        for name, content in records.items():
            files.replace(self.folder / name, content.encode())
        # The default out_dir is named after the time, so the same command would start afresh.
        if every and not start.checkpoint and self.folder.is_relative_to(Path(out_dir).absolute()):
            log.say(f"To resume, run the same command with out_dir={out_dir}")

    def save(self, step: int, state: State) -> None:
        config = OmegaConf.to_container(self.cfg, resolve=True)
        checkpoints.save(self.folder / run_folder.CHECKPOINTS, step, state, self.settings, config)

    def take_steps(
        self, stepper: Stepper, state: State, done: int, steps: log.StepLog
    ) -> tuple[State, list[dict[str, float | None]]]:
        train, readings = self.cfg.train, []
        last, every = train.steps, train.checkpoint_every
        early = done + math.ceil((last - done) / 10)
        pending: collections.deque[tuple[int, jax.Array, jax.Array]] = collections.deque()

        def record_all_but(count: int, sync: bool = False) -> None:
            while len(pending) > count:
                number, loss, finite = pending.popleft()
                steps.record(number, float(loss), bool(finite), sync)

        for step, starts in enumerate(self.corpus.training_starts(done), start=done + 1):
            batch = self.corpus.batch(starts, self.layout)
            if train.monitor_every and step % train.monitor_every == 0:
                record_all_but(0)
                log.findings(self.folder, step, stepper.monitor(state, batch))
                steps.restart_clock()
            state, loss, finite = stepper(state, batch)
            pending.append((step, loss, finite))
            saves = bool(every) and (step % every == 0 or step == last)
            pauses = saves or step in (early, last)
            # Each loss is read once the next step is under way, so the device never waits.
            record_all_but(0 if pauses else 1, sync=saves)
            if step in (early, last):
                # Before saving, whose buffers are no part of training.
                jax.block_until_ready(state)
                readings += [{"step": n, **memory.reading()} for n in (early, last) if n == step]
            if saves:
                self.save(step, state)
            if pauses:
                steps.restart_clock()
        return state, readings or [{"step": last, **memory.reading()}]

    def held_out_loss(self, stepper: Stepper, state: State) -> float:
        """It uses `state` up. The windows are the same whatever the seed."""
        size, window, losses = self.cfg.train.batch_size, self.job.window, []
        span = self.training_size, len(self.corpus)
        for starts in data.even_starts(*span, size, window, _HELD_OUT_BATCHES):
            state, loss, _ = stepper(state, self.corpus.batch(starts, self.layout), learn=False)
            losses.append(float(loss))
        return sum(losses) / len(losses)


def _shared_checkpoint(start: run_folder.Start | None) -> Checkpoint | None:
    """The checkpoint that process 0 chose."""
    path = cluster.exchange(str(start.checkpoint.path) if start and start.checkpoint else None)[0]
    with cluster.together():
        return Checkpoint.read(Path(path)) if path else None


def _require_shared(folder: Path) -> None:
    with cluster.together():
        if not folder.is_dir():
            raise UsageError(
                f"There is no folder {folder}. Put out_dir on a file system that every process "
                "shares, or set train.checkpoint_every=0."
            )


def _summarize(outcome: Outcome, folder: Path) -> None:
    facts = [] if outcome.held_out_loss is None else [f"held-out loss {outcome.held_out_loss:.4f}"]
    if outcome.lines:
        loss = outcome.lines[-1]["loss"]
        speed = statistics.median(line["tokens_per_s"] for line in outcome.lines)
        final = "Final loss " + ("not finite" if loss is None else f"{loss:.4f}")
        facts = [final, *facts, f"median {speed:,.0f} tokens/s"]
    if facts:
        log.say(f"{', '.join(facts)}: {folder / run_folder.METRICS}")


def _go_on(run: _Run, start: run_folder.Start | None, records: Mapping[str, str]) -> Outcome:
    """`start` is known to process 0 alone."""
    cfg, checkpoint = run.cfg, _shared_checkpoint(start)
    done = checkpoint.step if checkpoint else 0
    if done == cfg.train.steps:
        log.say(f"{run.folder} holds all {done} steps. Raise train.steps to train on.")
        if not cfg.data.held_out:
            return Outcome([], None, [], {})
    with cluster.together():
        stepper = Stepper(run.job, run.layout)
        projections = run.introduce(stepper)
        stepper.compile()
    state = run.restore(stepper, checkpoint) if checkpoint else stepper.new_state()
    # Only now that it is sure to train does the run change anything in the folder.
    with cluster.together():
        if start:
            run.claim(start, records)
    with log.StepLog(run.folder, done, cfg.train.steps, run.job.tokens_per_step) as steps:
        state, readings = run.take_steps(stepper, state, done, steps)
    held_out = run.held_out_loss(stepper, state) if cfg.data.held_out else None
    return Outcome(steps.lines, held_out, readings, projections)


def train(cfg: DictConfig, out_dir: Path, records: Mapping[str, str] | None = None) -> Outcome:
    """Trains in process 0's `out_dir`. `records` are files to put there, if it is not refused."""
    cluster.join(cfg)
    folder, start = Path(cluster.exchange(str(out_dir.absolute()))[0]), None
    begun_raw = cluster.exchange(run_folder.begun_raw(folder) if cluster.is_first() else None)[0]
    with cluster.together():
        run = _Run(cfg, folder, begun_raw)
    shared = {**run.settings, "mesh": dict(cfg.mesh), "te.backend": cfg.te.backend}
    shared |= {f"train.{key}": cfg.train[key] for key in ("checkpoint_every", "monitor_every")}
    cluster.require_same(shared, "Give each the same config and text.")
    with contextlib.ExitStack() as held, memory.explaining_exhaustion():
        with cluster.together():
            if cluster.is_first():
                held.enter_context(files.locked(folder))
                start = run_folder.inspect(folder, run.settings, cfg.train.resume)
        if cfg.train.checkpoint_every:
            _require_shared(folder)
        outcome = _go_on(run, start, records or {})
    _summarize(outcome, folder)
    return outcome
