"""A run's folder: whose it is, where the run goes on from, and its metrics. Process 0 keeps it."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import yaml

from te_plugin.demo import checkpoints, files, settings
from te_plugin.demo.checkpoints import Checkpoint
from te_plugin.demo.settings import Settings
from te_plugin.errors import UsageError

FORMAT = 1
METRICS = "metrics.jsonl"
CHECKPOINTS = "checkpoints"


class Line(TypedDict):
    """One step's metrics. A loss that is not finite is None."""

    step: int
    loss: float | None
    tokens_per_s: float
    skipped: NotRequired[bool]


@dataclasses.dataclass(frozen=True)
class Start:
    """`earlier_lines` of the metrics belong to runs before this one, and are never touched."""

    checkpoint: Checkpoint | None
    earlier_lines: int
    damaged: Mapping[Path, str]


def _lines(folder: Path) -> list[bytes]:
    try:
        return (folder / METRICS).read_bytes().splitlines(keepends=True)
    except FileNotFoundError:
        return []
    except OSError as error:
        raise UsageError(f"Cannot read {folder / METRICS}: {error.strerror}.") from None


def _step_of(line: bytes) -> int | None:
    try:
        return int(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):
        return None


def _model_in_hydras_record(folder: Path) -> Settings:
    """All that a folder from before run.json says about its model."""
    try:
        model = yaml.safe_load((folder / ".hydra" / "config.yaml").read_bytes())["model"]
        return {f"model.{key}": n for key, n in {"experts": 0, **model}.items() if type(n) is int}
    except (OSError, yaml.YAMLError, KeyError, TypeError):
        return {}


def _require_same_model(folder: Path, old: Mapping[str, object], new: Settings) -> None:
    # A folder that records nothing of its model may be any model's.
    changes = settings.changes(old, new) if old else {}
    if causes := [changes[key] for key in settings.MODEL_KEYS if key in changes]:
        if "model.vocabulary" in changes and "data.tokenizer" in changes:
            causes.append(changes["data.tokenizer"])
        raise UsageError(
            f"{folder} holds a run of another model: {'; '.join(causes)}. Name another out_dir."
        )


def _require_resumable(checkpoint: Checkpoint, new: Settings, insist: bool) -> None:
    folder = checkpoint.path.parents[1]
    _require_same_model(folder, checkpoint.settings, new)
    changes = settings.changes(checkpoint.settings, new)
    changes.pop("train.steps", None)
    if changes and not insist:
        raise UsageError(
            f"{folder} holds a run with other settings: {'; '.join(changes.values())}. Add "
            f"train.resume=true to go on from its step {checkpoint.step}, or name another out_dir."
        )
    if checkpoint.step > new["train.steps"]:
        raise UsageError(
            f"{folder} holds a run at step {checkpoint.step}, past train.steps. Raise train.steps, "
            "or name another out_dir."
        )


def _record(folder: Path) -> dict[str, Any]:
    keys = "settings", "earlier_lines", "checkpoint_every"
    return files.read_record(folder / "run.json", FORMAT, *keys)


def begun_raw(folder: Path) -> str | None:
    """The hash of the text in the folder's checkpoint, if that run read its files raw.

    A record with no `raw` is of a release that read them no other way.
    """
    try:
        checkpoint, _ = checkpoints.newest(folder / CHECKPOINTS)
        record = _record(folder) if (folder / "run.json").exists() else {}
    except UsageError:  # `inspect` reports it
        return None
    is_raw = record.get("raw", True)
    return str(checkpoint.settings.get("data.sha256")) if checkpoint and is_raw else None


def inspect(folder: Path, new: Settings, insist: bool) -> Start:
    """Where a run with these settings would start, or why it may not. It changes nothing."""
    checkpoint, damaged = checkpoints.newest(folder / CHECKPOINTS)
    record = _record(folder) if (folder / "run.json").exists() else None
    if checkpoint:
        _require_resumable(checkpoint, new, insist)
        return Start(checkpoint, record["earlier_lines"] if record else 0, damaged)
    if insist:
        raise UsageError(
            f"train.resume is true, and {folder} holds no checkpoint. Name the run's folder in "
            "out_dir, or leave train.resume out."
        )
    if lines := len(_lines(folder)):
        old = record["settings"] if record else _model_in_hydras_record(folder)
        _require_same_model(folder, old, new)
    if record and not settings.changes(record["settings"], new):
        stopped_before_saving = 0 <= lines - record["earlier_lines"] <= record["checkpoint_every"]
        if stopped_before_saving:
            return Start(None, record["earlier_lines"], {})
    return Start(None, lines, {})


def _cut_metrics(folder: Path, start: Start) -> None:
    """Drops the lines of steps that will be taken again, and ends the last line that stays."""
    lines, step = _lines(folder), start.checkpoint.step if start.checkpoint else 0
    count = len(lines)
    while count > start.earlier_lines and (_step_of(lines[count - 1]) or step + 1) > step:
        count -= 1
    with (folder / METRICS).open("ab") as file:
        file.truncate(sum(map(len, lines[:count])))
        if count and not lines[count - 1].endswith(b"\n"):
            file.write(b"\n")


def claim(
    folder: Path, start: Start, new: Settings, checkpoint_every: int, raw: bool = False
) -> list[str]:
    """Readies the folder for the run's next step, and returns what the user should know."""
    notices = []
    with files.writing(folder):
        checkpoints.remove_unfinished(folder / CHECKPOINTS)
        for path, problem in start.damaged.items():
            notices.append(f"{problem}. That checkpoint is now {checkpoints.set_aside(path)}.")
        _cut_metrics(folder, start)
    record = {
        "settings": new,
        "earlier_lines": start.earlier_lines,
        "checkpoint_every": checkpoint_every,
        "raw": raw,
    }
    files.write_record(folder / "run.json", FORMAT, record)
    if start.earlier_lines and not start.checkpoint:
        notices.append(
            f"{folder} has no checkpoint, so this run starts at step 1, after the "
            f"{start.earlier_lines} lines already in {METRICS}."
        )
    return notices


def append(folder: Path, line: Line, sync: bool) -> None:
    with files.writing(folder / METRICS):
        with (folder / METRICS).open("a") as file:
            file.write(json.dumps(line) + "\n")
        if sync:
            files.sync(folder / METRICS)


def own_lines(folder: Path) -> list[Line]:
    """The metrics of the folder's present run, from its first step."""
    return [json.loads(line) for line in _lines(folder)[_record(folder)["earlier_lines"] :]]
