"""The table and the plot of a comparison. Both are made from its record alone."""

import importlib.util
import io
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from te_plugin.demo import files

Record = Mapping[str, Any]


def reseeded(baseline: str) -> str:
    """The name of the baseline's second run."""
    return f"{baseline}-seed2"


def _finished(record: Record) -> dict[str, Record]:
    return {name: run for name, run in record["runs"].items() if "error" not in run}


def _held_out_gaps(record: Record) -> dict[str, float]:
    """Percent above the baseline, for the other runs that have a finite loss."""
    losses = {name: run["held_out_loss"] for name, run in _finished(record).items()}
    base = losses.pop(record["baseline"], None)
    return {name: 100 * (x / base - 1) for name, x in losses.items() if base and x is not None}


def _smoothed(run: Record) -> np.ndarray:
    """At each step, the mean of the finite losses over the last twentieth of a run."""
    losses = np.array(run["losses"], float)
    kernel, finite = np.ones(max(len(losses) // 20, 1)), np.isfinite(losses)
    sums, counts = (np.convolve(x, kernel)[: len(losses)] for x in (np.nan_to_num(losses), finite))
    return sums / np.where(counts, counts, np.nan)


def _unit(record: Record) -> str:
    """What a loss is averaged over. The runs of one record share their tokenizer."""
    tokenized = any("data.tokenizer" in run["settings"] for run in _finished(record).values())
    return "token" if tokenized else "byte"


def _title(record: Record) -> str:
    runs = _finished(record).values()
    if not runs:
        return "No run finished"
    size = next(iter(runs))["settings"]
    return (
        f"Depth {size['model.layers']}, width {size['model.width']}, {size['train.steps']:,} "
        f"steps of {size['train.batch_size']} x {size['model.context']} {_unit(record)}s, on "
        + " and ".join(sorted({run["device"] for run in runs}))
    )


def table(record: Record) -> Table:
    def cell(value: float | None, form: str = ",.0f", unit: str = "") -> str:
        return "-" if value is None else f"{value:{form}}{unit}"

    gaps, result = _held_out_gaps(record), Table("", title=_title(record), box=box.SIMPLE_HEAD)
    headings = ("train loss", "held-out loss", f"gap to {record['baseline']}", "tokens/s")
    for heading in (*headings, "peak MiB", "device MiB", "host MiB", "skipped"):
        result.add_column(heading, justify="right")
    for name, run in record["runs"].items():
        if "error" in run:
            result.add_row(name, "failed")
            continue
        early, late = run["memory"][0], run["memory"][-1]
        result.add_row(
            name,
            cell(_smoothed(run)[-1], ".4f"),
            cell(run["held_out_loss"], ".4f"),
            cell(gaps.get(name), "+.2f", "%"),
            cell(run["tokens_per_s"]),
            cell(late["device_peak_mib"]),
            *(f"{cell(early[key])} > {cell(late[key])}" for key in ("device_mib", "host_mib")),
            str(run["skipped_steps"]),
        )
    result.caption = "Device and host memory: after a tenth of the steps > after the last."
    return result


def plot(record: Record) -> bytes:
    """A PNG of the loss curves, their gaps, and the gaps in held-out loss."""
    from matplotlib.figure import Figure

    baseline, gaps = record["baseline"], _held_out_gaps(record)
    curves = {name: _smoothed(run) for name, run in _finished(record).items()}
    grays = {baseline: "black", reseeded(baseline): "darkgray"}
    colors = {name: f"C{i}" for i, name in enumerate(n for n in curves if n not in grays)} | grays
    figure = Figure(figsize=(14, 4.4), layout="constrained")
    losses, over_time, held_out = figure.subplots(1, 3)
    for name, curve in curves.items():
        steps, style = np.arange(1, len(curve) + 1), {"color": colors[name], "linewidth": 1.2}
        losses.plot(steps, curve, label=name, **style)
        if baseline in curves:
            # The first steps' gaps are large and short-lived, and would set the scale.
            settled = slice(len(curve) // 5, None)
            over_time.plot(steps[settled], 100 * (curve / curves[baseline] - 1)[settled], **style)
    losses.set(title="Training loss, smoothed", xlabel="step", ylabel=f"nats a {_unit(record)}")
    losses.legend(frameon=False)
    over_time.set(
        title=f"Gap to {baseline} in training loss",
        xlabel="step (a second seed has other batches)",
        ylabel="%",
    )
    bars = held_out.barh(list(gaps), list(gaps.values()), color=[colors[name] for name in gaps])
    held_out.bar_label(bars, fmt="%+.2f%%", padding=3)
    if noise := abs(gaps.get(reseeded(baseline), 0)):
        held_out.axvspan(-noise, noise, color="0.92", zorder=0)
    held_out.axvline(0, color="black", linewidth=0.8)
    held_out.use_sticky_edges = False
    held_out.margins(x=0.4)
    held_out.invert_yaxis()
    held_out.set(title=f"Gap to {baseline} in held-out loss", xlabel="% (shaded: between seeds)")
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(_title(record))
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=110)
    return image.getvalue()


def show(record: Record, folder: Path) -> None:
    Console(width=None if Console().is_terminal else 160).print(table(record))
    for name, run in record["runs"].items():
        if "error" in run:
            print(f"{name}: {run['error']}", file=sys.stderr)
    if not importlib.util.find_spec("matplotlib"):
        print(
            "warning: There is no plot, as matplotlib is missing. Install it, and run this command "
            f"with compare.recipes=[] out_dir={folder}",
            file=sys.stderr,
        )
    elif _finished(record):
        files.replace(folder / "compare.png", plot(record))
        print(f"Plot: {folder / 'compare.png'}")
