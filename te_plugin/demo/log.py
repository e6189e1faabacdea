"""What a run tells its user: notices, a progress bar and metrics.jsonl. Only process 0 speaks."""

import math
import sys
import time
from pathlib import Path

from rich import progress
from rich.console import Console

from te_plugin.demo import cluster, files, run_folder
from te_plugin.report.monitor import Findings

_NAMED_SKIPS = 10


def say(message: str) -> None:
    if cluster.is_first():
        print(message, flush=True)


def warn(message: str) -> None:
    if cluster.is_first():
        print(f"warning: {message}", file=sys.stderr, flush=True)


def findings(folder: Path, step: int, found: Findings) -> None:
    if cluster.is_first():
        path = folder / "monitor" / f"{step}.txt"
        files.replace(path, f"{found}\n".encode())
        worst = (
            f"the worst layer is {found.layers[0].path}"
            if found.layers
            else "no layer is quantized"
        )
        say(f"Step {step}: {worst}: {path}")


class StepLog:
    """A context in which steps are recorded. `lines` holds what was written."""

    def __init__(self, folder: Path, done: int, steps: int, tokens_per_step: int) -> None:
        self._folder, self._tokens, self._skips = folder, tokens_per_step, 0
        self.lines: list[run_folder.Line] = []
        self._bar = progress.Progress(
            *progress.Progress.get_default_columns(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.fields[status]}"),
            console=Console(highlight=False, soft_wrap=True, quiet=not cluster.is_first()),
        )
        self._task = self._bar.add_task("Training", total=steps, completed=done, status="")

    def __enter__(self) -> "StepLog":
        self._bar.start()
        self.restart_clock()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()
        if self._skips:
            warn(f"{self._skips} of {len(self.lines)} steps were not finite, and were skipped.")

    def restart_clock(self) -> None:
        """Leaves a pause, as for a checkpoint, out of the next step's speed."""
        self._last = time.perf_counter()

    def record(self, step: int, loss: float, finite: bool, sync: bool = False) -> None:
        now = time.perf_counter()
        speed, self._last = self._tokens / (now - self._last), now
        line: run_folder.Line = {
            "step": step,
            "loss": loss if math.isfinite(loss) else None,
            "tokens_per_s": speed,
        }
        if not finite:
            line["skipped"] = True
            self._skips += 1
            if self._skips <= _NAMED_SKIPS:
                cause = "gradient" if math.isfinite(loss) else "loss"
                warn(f"Skipped step {step}: its {cause} is not finite.")
        self.lines.append(line)
        if cluster.is_first():
            run_folder.append(self._folder, line, sync)
        self._bar.update(self._task, advance=1, status=f"loss {loss:.3f}, {speed:,.0f} tokens/s")
