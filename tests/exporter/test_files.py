"""What an export leaves on the disk, also when it fails."""

import errno
import json
import sys
import tracemalloc
from pathlib import Path

import filelock
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import te_plugin as te
from te_plugin import exporter
from te_plugin.exporter import files

from exports import loaded, stored
from helpers import PER_TOKEN, assert_identical

FORMAT_1 = Path(__file__).with_name("format_1.safetensors")


def model(params, x):
    def layer(x, p):
        return x @ p["dense"]["kernel"] + p["dense"]["bias"], None

    return jax.lax.scan(layer, x, params["layers"])[0]


def export(path, factor=1, layers=3, width=16):
    kernel = jnp.arange(layers * width * width).reshape(layers, width, width) % 97 - 40
    dense = {"kernel": kernel * (factor / 64), "bias": kernel[:, 0] / 8}
    fn = te.swap_function(model, PER_TOKEN)
    te.export(path, fn, {"layers": {"dense": dense}}, jnp.ones((16, width)))


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture(params=["file", "folder", "shards"])
def target(request, tmp_path, monkeypatch):
    if request.param == "shards":
        monkeypatch.setattr(files, "SHARD_BYTES", 400)
    return tmp_path / ("out.safetensors" if request.param == "file" else "out")


def test_this_release_writes_what_format_1_stored(target):
    """If this fails, raise the format's number, and keep reading that file."""
    export(target)
    (tensors, config), (expected, expected_config) = stored(target), stored(FORMAT_1)
    assert_identical(tensors, expected)
    assert config == expected_config
    reference = target.parent / "reference"
    reference.touch()
    for path in target.parent.rglob("*.safetensors"):
        assert path.stat().st_mode == reference.stat().st_mode
        with safetensors.safe_open(path, "np") as file:
            assert (file.metadata()["format"], file.metadata()["te_plugin_export"]) == ("pt", "1")


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_failed_write_loses_nothing_and_leaves_nothing(target, failure, monkeypatch):
    export(target)
    before = contents(target.parent)

    def failing(tensors, path, metadata):
        safetensors.numpy.save_file(tensors, path, metadata)
        if "layers.2.dense.weight" in tensors:
            path.write_bytes(path.read_bytes()[:50])
            raise failure

    monkeypatch.setattr(files, "save_file", failing)
    with pytest.raises(ValueError if isinstance(failure, OSError) else KeyboardInterrupt):
        export(target, factor=2)
    assert contents(target.parent) == before


@pytest.mark.parametrize("sizes", [(400, 400), (400, 2**30), (2**30, 400)])
def test_a_kill_at_any_rename_leaves_the_old_weights_or_the_new(sizes, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "SHARD_BYTES", sizes[0])
    export(tmp_path)
    old, found, replace = loaded(tmp_path)["layers.2.dense.weight"], [], Path.replace

    def watched(self, target):
        replace(self, target)
        tensors = loaded(tmp_path)
        found.append({tensors[f"layers.{i}.dense.weight"].max() / old.max() for i in range(3)})

    monkeypatch.setattr(files, "SHARD_BYTES", sizes[1])
    monkeypatch.setattr(Path, "replace", watched)
    export(tmp_path, factor=2)
    assert found and all(each in ({1}, {2}) for each in found)
    np.testing.assert_array_equal(loaded(tmp_path)["layers.2.dense.weight"], 2 * old)
    assert len([*tmp_path.iterdir()]) == (6 if sizes[1] == 400 else 2)


def test_the_models_config_is_kept_and_a_killed_exports_remains_are_not(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama", "quantization_config": 1}')
    (tmp_path / ".export.partial" / "new").mkdir(parents=True)
    (tmp_path / ".export.partial" / "new" / "model.safetensors").write_text("half")
    export(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config == {"model_type": "llama", "quantization_config": stored(FORMAT_1)[1]}
    assert {path.name for path in tmp_path.iterdir()} == {"config.json", "model.safetensors"}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", safetensors.numpy.save({"w": np.ones(2)}), "Name a new folder"),
        ("model.safetensors", b"damaged", "Name a new folder"),
        ("config.json", b"[1]", "no JSON object"),
    ],
    ids=["a checkpoint", "a damaged file", "a bad config"],
)
def test_other_files_are_never_replaced(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        export(tmp_path)
    assert contents(tmp_path) == {tmp_path / name: content}


def test_two_exports_do_not_share_a_place(tmp_path):
    lock = tmp_path / ".export.partial" / "lock"
    with filelock.FileLock(lock), pytest.raises(ValueError, match="Another export"):
        export(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="Cannot write"):
        export(tmp_path / "file")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["out", "out.safetensors"])
def test_memory_holds_a_shard_and_not_the_model(name, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "SHARD_BYTES", 2**17)
    layers, width, live = 128, 256, []
    export(tmp_path / name, 1, layers, width)
    matrix, before = exporter.tensors.Quantized.matrix, sum(x.nbytes for x in jax.live_arrays())

    def watched(self, pieces):
        live.append(sum(x.nbytes for x in jax.live_arrays()) - before)
        return matrix(self, pieces)

    monkeypatch.setattr(exporter.tensors.Quantized, "matrix", watched)
    tracemalloc.start()
    try:
        export(tmp_path / name, 1, layers, width)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    exported = layers * width * width
    assert peak < exported / 4
    assert len(live) == layers and max(live) - live[0] < exported / 4


def test_only_a_call_needs_safetensors(tmp_path, monkeypatch):
    monkeypatch.delattr(exporter, "files")
    monkeypatch.delitem(sys.modules, "te_plugin.exporter.files")
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(ValueError, match="pip install"):
        export(tmp_path)
