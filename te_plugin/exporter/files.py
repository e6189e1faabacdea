"""Writes an export beside its place, and moves it there only when it is whole and on the disk."""

import contextlib
import json
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import filelock
import numpy as np
from jaxtyping import PyTree
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from te_plugin.errors import UsageError
from te_plugin.stored.files import sync

# Raise it with any change that a reader of stored exports could notice, as docs/export.md says.
FORMAT = 1
VERSION_KEY = "te_plugin_export"
SHARD_BYTES = 2**30

Tensors = Iterable[tuple[str, np.ndarray]]

_SUFFIX, _CONFIG, _INDEX = ".safetensors", "config.json", "model.safetensors.index.json"
_ONE_FILE = "model.safetensors"
_SHARD = re.compile(r"model-[0-9a-f]{8}-\d+\.safetensors")
_METADATA = {"format": "pt", VERSION_KEY: str(FORMAT)}


@contextlib.contextmanager
def _staging(path: Path, folder: Path) -> Iterator[Path]:
    """An empty folder, on the same disk as `path`. One that a killed export left is taken over."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder / "lock", blocking=False):
            try:
                shutil.rmtree(folder / "new", ignore_errors=True)
                (folder / "new").mkdir()
                yield folder / "new"
            finally:
                shutil.rmtree(folder, ignore_errors=True)
    except filelock.Timeout:
        raise UsageError(f"Another export is writing {path}. Let it end first.") from None
    except (OSError, SafetensorError) as error:
        raise UsageError(
            f"Cannot write {path}: {error}. Nothing that was there is lost: make room, or name "
            "another place."
        ) from error


def _save(tensors: dict[str, np.ndarray], path: Path, metadata: Mapping[str, str]) -> None:
    # The library makes a file that only its owner can read, and a server is often another user.
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, dict(metadata))
    path.chmod(mode)
    sync(path)


def _save_json(content: Mapping[str, PyTree], path: Path) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", "utf-8")
    sync(path)


def _write_file(path: Path, tensors: Tensors, config: Mapping[str, PyTree]) -> None:
    """The library takes all tensors at once, so they wait in a file and not in memory."""
    with _staging(path, path.with_name(f".{path.name}.partial")) as new:
        places = {}
        with (new / "tensors").open("wb") as spool:
            for name, x in tensors:
                places[name] = x.shape, x.dtype, spool.tell()
                spool.write(x.ravel().view(np.uint8).data)
        stored = np.memmap(new / "tensors", mode="r")
        views = {
            name: np.ndarray(shape, dtype, stored, offset)
            for name, (shape, dtype, offset) in places.items()
        }
        described = json.dumps(config["quantization_config"])
        _save(views, new / _ONE_FILE, {**_METADATA, "quantization_config": described})
        (new / _ONE_FILE).replace(path)
        sync(path.parent)


def _earlier_export(folder: Path) -> list[Path]:
    """Its files, those that loaders start from first. Other weights are never replaced."""
    found = [*folder.glob(f"*{_SUFFIX}")]
    for path in found:
        version = None
        with contextlib.suppress(SafetensorError), safe_open(path, "np") as file:
            version = (file.metadata() or {}).get(VERSION_KEY)
        if version is None or not (path.name == _ONE_FILE or _SHARD.fullmatch(path.name)):
            raise UsageError(
                f"{folder} holds {path.name}, which is no part of an earlier export there. Name a "
                "new folder, and copy config.json and the tokenizer's files into it."
            )
    return [folder / _INDEX, *sorted(found, key=lambda path: path.name != _ONE_FILE)]


def _model_config(path: Path) -> dict[str, PyTree]:
    try:
        return {**json.loads(path.read_bytes())} if path.exists() else {}
    except (ValueError, TypeError):
        raise UsageError(f"{path} holds no JSON object. Copy the model's own there.") from None


def _shards(tensors: Tensors) -> Iterator[dict[str, np.ndarray]]:
    """Each is emptied when the next is asked for. A weight's scales stay beside it."""
    shard, size = dict[str, np.ndarray](), 0
    for name, x in tensors:
        if shard and size + x.nbytes > SHARD_BYTES and not name.endswith("weight_scale"):
            yield shard
            shard.clear()
            size = 0
        shard[name], size = x, size + x.nbytes
    yield shard


def _write_folder(folder: Path, tensors: Tensors, config: Mapping[str, PyTree]) -> None:
    """New shards have new names, so one rename takes a loader from the old weights to the new."""
    with _staging(folder, folder / ".export.partial") as new:
        old, tag = _earlier_export(folder), uuid.uuid4().hex[:8]
        _save_json({**_model_config(folder / _CONFIG), **config}, new / _CONFIG)
        names, places, size = list[str](), dict[str, str](), 0
        for shard in _shards(tensors):
            names.append(f"model-{tag}-{len(names) + 1:05}{_SUFFIX}")
            _save(shard, new / names[-1], _METADATA)
            places |= dict.fromkeys(shard, names[-1])
            size += sum(x.nbytes for x in shard.values())
        if len(names) == 1:
            (new / names.pop()).replace(new / _ONE_FILE)
            names.append(_ONE_FILE)
        else:
            metadata = {"total_size": size, VERSION_KEY: FORMAT}
            _save_json({"metadata": metadata, "weight_map": places}, new / _INDEX)
            names.append(_INDEX)
        # The last name is the one that a loader starts from.
        for name in (*names[:-1], _CONFIG, names[-1]):
            (new / name).replace(folder / name)
            sync(folder)
        for path in old:
            if path.name not in names:
                path.unlink(missing_ok=True)


def write(path: Path, tensors: Tensors, config: Mapping[str, PyTree]) -> None:
    """`config` has the entries for the model's config.json."""
    # The library reads an array's memory as it lies, whatever its strides.
    dense = ((name, np.asarray(x, order="C")) for name, x in tensors)
    (_write_file if path.suffix == _SUFFIX else _write_folder)(path, dense, config)
