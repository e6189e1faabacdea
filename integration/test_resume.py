"""Checkpoints and faults, in whole runs. tests/demo has the finer cases, which need no training."""

import gzip
import random
import re
import shutil
import signal
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from te_plugin.demo import checkpoints, data, job
from te_plugin.demo.job import Job, next_byte_loss

import toy

pytestmark = toy.cpu_only
DELAYED = "te.recipe=DelayedScaling"
ROOT = Path(__file__).parents[1]
FIXTURE = ROOT / "integration" / "fixtures" / "run_format_1"


@pytest.fixture
def at_step_30(unbroken, tmp_path):
    """A run that was stopped before its last checkpoint."""
    folder = shutil.copytree(unbroken("DelayedScaling"), tmp_path / "run")
    shutil.rmtree(folder / "checkpoints" / "40")
    return folder


def kill_at_random(process, folder, chance, steps):
    """Kills it some time after it has taken a new step: in a step, a checkpoint or between."""

    def lines():
        metrics = folder / "metrics.jsonl"
        return metrics.read_bytes().count(b"\n") if metrics.exists() else 0

    wanted = lines() + chance.randint(*steps)
    while process.poll() is None and lines() < wanted:
        time.sleep(0.005)
    time.sleep(chance.uniform(0, 0.3))
    process.kill()
    toy.finish(process, -signal.SIGKILL)


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "kills"), [("DelayedScaling", 8), ("NVFP4BlockScaling", 8)])
def test_a_run_that_is_killed_gives_exactly_the_same_losses(
    spawn, cli, unbroken, tmp_path, recipe, kills
):
    expected, chance = toy.losses(unbroken(recipe)), random.Random(kills)
    command = "train", *toy.RUN, f"te.recipe={recipe}", "out_dir=run"
    for _ in range(kills):
        process = spawn(*toy.CLI, *command, "train.checkpoint_every=1")
        kill_at_random(process, tmp_path / "run", chance, steps=(1, 2) if kills > 2 else (2, 4))
    assert "Resumed from step" in cli(*command).out
    assert toy.losses(tmp_path / "run") == expected
    assert [line["step"] for line in toy.metrics(tmp_path / "run")] == list(range(1, 41))
    assert len(list((tmp_path / "run" / "checkpoints").iterdir())) == 2

    before = toy.contents(tmp_path)
    assert "holds all 40 steps" in cli(*command).out
    assert "another model: model.width was 32" in cli(*command, "model.width=64", status=2).err
    assert toy.contents(tmp_path) == before


def test_another_recipe_needs_asking_for_and_says_what_it_reset(train, at_step_30, capsys):
    before, expected = toy.contents(at_step_30), toy.losses(at_step_30)
    with pytest.raises(ValueError, match="was 'DelayedScaling' and is now 'none'.*resume=true"):
        train(at_step_30, "te.recipe=none")
    assert toy.contents(at_step_30) == before
    train(at_step_30, "te.recipe=none", "train.resume=true")
    assert "Reset the scale state" in capsys.readouterr().out
    losses = toy.losses(at_step_30)
    assert losses[:30] == expected[:30]
    assert losses[30:] != expected[30:]
    assert losses == pytest.approx(expected, rel=0.01)


def test_the_first_format_resumes_on_another_mesh(train, tmp_path):
    """The fixture is `at_step_30`, as the release that brought in the format wrote it."""
    folder = shutil.copytree(FIXTURE, tmp_path / "run")
    train(folder, DELAYED, "mesh.fsdp=2")
    assert toy.losses(folder) == pytest.approx(toy.losses(FIXTURE), rel=0.01)
    assert toy.losses(folder)[:30] == toy.losses(FIXTURE)[:30]


@pytest.mark.parametrize("release", ["c5d5f78", "e342b01"])
def test_a_checkpoint_and_scales_of_each_release_resume(train, tmp_path, release):
    stored = FIXTURE.with_name(f"run_of_{release}")
    folder = shutil.copytree(stored, tmp_path / "run")
    train(folder, DELAYED, "te.DelayedScaling.amax_history_len=4")
    assert toy.losses(folder)[:30] == toy.losses(stored)[:30]
    assert toy.losses(folder) == pytest.approx(toy.losses(stored), rel=0.01)


def test_a_run_that_began_on_raw_files_goes_on_with_them(train, tmp_path, capsys):
    """The release that wrote the fixture skipped compressed files, and entered no linked folder."""
    folder, corpus = shutil.copytree(FIXTURE, tmp_path / "run"), tmp_path / "corpus"
    for name in ("corpus", "elsewhere"):
        (tmp_path / name).mkdir()
        shutil.copy(toy.TEXT, tmp_path / name / "text.json")
    (corpus / "linked").symlink_to(tmp_path / "elsewhere")
    (corpus / "more.txt.gz").write_bytes(gzip.compress(b"more words"))
    train(folder, DELAYED, f"data.path={corpus}")
    assert toy.losses(folder) == pytest.approx(toy.losses(FIXTURE), rel=0.01)
    train(folder, DELAYED, f"data.path={corpus}")
    assert "holds all 40 steps" in capsys.readouterr().out


def test_a_compressed_file_that_joins_the_corpus_is_a_change(train, at_step_30, tmp_path_factory):
    corpus = tmp_path_factory.mktemp("corpus")
    shutil.copy(toy.TEXT, corpus)
    (corpus / "more.txt.gz").write_bytes(gzip.compress(b"more words"))
    with pytest.raises(ValueError, match="the text of data.path is different"):
        train(at_step_30, DELAYED, f"data.path={corpus}")


def test_the_manuals_example_loads_parameters_into_the_stock_model(cached, tmp_path, monkeypatch):
    shutil.copytree(FIXTURE / "checkpoints" / "30", tmp_path / "runs/a/checkpoints/500")
    monkeypatch.chdir(tmp_path)
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/training.md").read_text(), re.S)
    exec(example, found := {})
    batch = data.batch(data.load(str(toy.TEXT), 1), 8, 17, seed=0, step=30)
    loss = jax.jit(next_byte_loss, static_argnums=0)(
        Job(toy.config()).stock_model, found["params"], batch
    )
    assert loss == pytest.approx(toy.losses(FIXTURE)[30], rel=0.01)


@pytest.mark.parametrize("part", ["loss", pytest.param("gradient", marks=pytest.mark.slow)])
def test_a_step_that_is_not_finite_is_skipped(train, unbroken, tmp_path, monkeypatch, capsys, part):
    folder = shutil.copytree(unbroken("none"), tmp_path / "run")
    shutil.rmtree(folder / "checkpoints" / "40")
    spoiled = data.batch(data.load(str(toy.TEXT), 1), 8, 17, seed=0, step=38)

    def loss(model, params, batch):
        good = (batch != spoiled).any()
        # The root of zero is finite, and its slope is not.
        extra = jnp.sqrt(0 * params["norm"]["scale"].sum() + good - (part == "loss") * ~good)
        return next_byte_loss(model, params, batch) + extra - good

    monkeypatch.setattr(job, "next_token_loss", loss)
    train(folder, "te.recipe=none")
    assert f"Skipped step 39: its {part} is not finite" in capsys.readouterr().err
    *_, skipped, last = lines = toy.metrics(folder)
    assert [line["step"] for line in lines if line.get("skipped")] == [39]
    assert (skipped["loss"] is None) == (part == "loss")
    assert last["loss"] == pytest.approx(toy.losses(unbroken("none"))[-1], rel=0.01)
    saved = checkpoints.Checkpoint.read(folder / "checkpoints" / "40").restore("optimizer", None)
    assert saved["count"] == 39
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(saved))


def test_a_full_disk_ends_in_one_message(spawn, tmp_path):
    """In a process of its own, since what other threads print would not be captured."""
    command = *toy.CLI, "train", *toy.RUN, "train.steps=2", "te.recipe=none", "out_dir=run"
    with toy.files_limited_to(16_000):
        process = spawn(*command, JAX_ENABLE_COMPILATION_CACHE="0")
    errors = toy.finish(process, status=2).stderr
    assert errors.splitlines()[-1].startswith("error: Cannot write ")
    assert "Traceback" not in errors
    assert not list((tmp_path / "run" / "checkpoints").iterdir())
