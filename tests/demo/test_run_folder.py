"""Checkpoints and metrics, with a state of two arrays in place of a model's."""

import json
import shutil

import jax
import numpy as np
import pytest

from te_plugin.demo import checkpoints, files, run_folder, settings

import toy


def settings_of(*overrides, text="abc"):
    return json.loads(json.dumps(settings.of(toy.config(*overrides), text)))


SETTINGS = settings_of()


def state(step):
    weights = np.random.default_rng(step).normal(size=4000).astype(np.float32)
    return {"params": {"w": jax.device_put(weights)}, "scales": {}}


def begin(folder, new=SETTINGS, every=2, insist=False):
    start = run_folder.inspect(folder, new, insist)
    return start, run_folder.claim(folder, start, new, every)


def take(folder, *steps, save=()):
    for step in steps:
        run_folder.append(folder, {"step": step}, sync=False)
        if step in save:
            checkpoints.save(folder / "checkpoints", step, state(step), SETTINGS, {})


def steps(folder):
    return [line["step"] for line in toy.metrics(folder)]


def names(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    begin(folder := tmp_path_factory.mktemp("run"))
    take(folder, *range(1, 12), save=(2, 8, 10))
    return folder


@pytest.fixture
def folder(original, tmp_path):
    """Eleven steps, and checkpoints of the eighth and tenth."""
    return shutil.copytree(original, tmp_path / "run")


@pytest.mark.parametrize("tail", [b"", b'{"step": 12, "lo', b'{"step": 1', b"\0\0\0\n\xff"])
def test_steps_after_the_checkpoint_are_dropped_however_they_end(folder, tail):
    with (folder / "metrics.jsonl").open("ab") as file:
        file.write(tail)
    (folder / "checkpoints" / "12.partial" / "params").mkdir(parents=True)
    start, _ = begin(folder)
    take(folder, 11)
    assert steps(folder) == list(range(1, 12))
    assert names(folder) == ["10", "8"]
    restored = start.checkpoint.restore("params", state(0)["params"])
    np.testing.assert_array_equal(restored["w"], state(10)["params"]["w"])


@pytest.mark.parametrize("victim", ["manifest.json", "params/_METADATA", "params/*/d/*"])
def test_a_half_written_checkpoint_is_set_aside_for_the_one_before(folder, victim):
    path = next((folder / "checkpoints" / "10").glob(victim))
    path.write_bytes(path.read_bytes()[:20])
    start, (notice,) = begin(folder)
    assert start.checkpoint.step == steps(folder)[-1] == 8
    assert str(path) in notice
    assert names(folder) == ["10.damaged", "8"]


def test_with_no_whole_checkpoint_nothing_starts_again(folder):
    for manifest in folder.glob("checkpoints/*/manifest.json"):
        manifest.unlink()
    with pytest.raises(ValueError, match="No checkpoint in .* is whole"):
        begin(folder)
    assert len(steps(folder)) == 11


@pytest.mark.parametrize("record", ["checkpoints/10/manifest.json", "run.json"])
def test_a_newer_format_is_refused(folder, record):
    (folder / record).write_text('{"format": 2}')
    with pytest.raises(ValueError, match="has format 2.*Upgrade"):
        begin(folder)


def test_a_full_disk_loses_no_checkpoint(folder):
    before = toy.contents(folder)
    with toy.files_limited_to(8000), pytest.raises(ValueError, match="File too large.*make room"):
        checkpoints.save(folder / "checkpoints", 12, state(12), SETTINGS, {})
    with toy.files_limited_to(10), pytest.raises(ValueError, match="Cannot write .*run.json"):
        files.write_record(folder / "run.json", 1, {"settings": SETTINGS})
    assert toy.contents(folder) == before
    size = (folder / "metrics.jsonl").stat().st_size
    with toy.files_limited_to(size + 5), pytest.raises(ValueError, match="write .*metrics.jsonl"):
        take(folder, 12)
    assert begin(folder)[0].checkpoint.step == steps(folder)[-1] == 10


@pytest.mark.parametrize(
    ("new", "message"),
    [
        (settings_of("te.recipe=BF16"), "te.recipe was 'auto'"),
        (settings_of("te.DelayedScaling.margin=1"), "margin was 0"),
        (settings_of("te.rules=[{match: up, recipe: none}]"), "te.rules was"),
        (settings_of("train.seed=1"), "train.seed was 0"),
        (settings_of(text="other"), "the text of data.path is different"),
    ],
)
def test_other_settings_need_train_resume(folder, new, message):
    with pytest.raises(ValueError, match=f"{message}.*train.resume=true"):
        begin(folder, new)
    assert begin(folder, new, insist=True)[0].checkpoint.step == 10


def test_what_may_change_freely(folder):
    free = "mesh.dp=2", "train.steps=99", "te.recipe=AUTO", "te.backend=reference", "data.path=b"
    new = settings_of(*free, "te.DelayedScaling.fp8_format=hybrid") | {"te.Later.field": 1}
    assert begin(folder, new)[0].checkpoint.step == 10


@pytest.mark.parametrize(
    ("override", "message"), [("model.heads=4", "another model"), ("train.steps=9", "past train")]
)
def test_what_train_resume_does_not_allow(folder, override, message):
    with pytest.raises(ValueError, match=message):
        begin(folder, settings_of(override), insist=True)


def test_train_resume_needs_a_checkpoint(tmp_path):
    with pytest.raises(ValueError, match="holds no checkpoint"):
        begin(tmp_path, insist=True)


def test_a_run_that_was_stopped_before_its_first_checkpoint_starts_cleanly(tmp_path):
    for _ in range(2):
        begin(tmp_path)
        take(tmp_path, 1, 2)
    assert steps(tmp_path) == [1, 2]


def test_metrics_that_no_checkpoint_stands_behind_are_kept(folder):
    shutil.rmtree(folder / "checkpoints")
    with pytest.raises(ValueError, match="another model"):
        begin(folder, settings_of("model.layers=2"))
    assert "after the 11 lines" in begin(folder)[1][0]
    assert len(steps(folder)) == 11


def test_a_folder_of_the_first_release_is_appended_to(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n{"step": 2}\n{"step": 3}')
    begin(tmp_path)
    take(tmp_path, 1, 2, 3, save=[2])
    begin(tmp_path)
    assert steps(tmp_path) == [1, 2, 3, 1, 2]
    assert run_folder.own_lines(tmp_path) == [{"step": 1}, {"step": 2}]


def test_a_folder_of_the_first_release_with_another_model_is_refused(tmp_path):
    take(tmp_path, 1)
    files.replace(tmp_path / ".hydra" / "config.yaml", b"model: {layers: 20}")
    with pytest.raises(ValueError, match="another model: model.layers was 20"):
        begin(tmp_path)


def test_two_runs_cannot_share_a_folder(tmp_path):
    with files.locked(tmp_path), pytest.raises(ValueError, match="Another run is using"):
        files.locked(tmp_path).__enter__()
    with files.locked(tmp_path):
        pass
    assert list(tmp_path.iterdir()) == []
