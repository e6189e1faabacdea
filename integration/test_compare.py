import json
import multiprocessing
import re
import shutil
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from te_plugin.demo import comparison, comparison_report
from te_plugin.demo import comparison_results as results

import toy

pytestmark = toy.cpu_only
COMPARE = ("compare", *toy.RUN, "compare.recipes=[float8currentscaling]", "out_dir=out")
NAMES = ["BF16", "BF16-seed2", "Float8CurrentScaling"]
# Written by c5d5f78, with the toy's sizes.
OLD = Path(__file__).parent / "fixtures" / "compare_format_1" / "compare.json"


@pytest.mark.slow
def test_compare_survives_a_failure_and_redoes_nothing(cli, tmp_path, monkeypatch):
    def runs():
        return json.loads((tmp_path / "out" / "compare.json").read_text())["runs"]

    def kill_the_second_run():
        while (
            not (tmp_path / "out" / "compare.json").exists()
            or not multiprocessing.active_children()
        ):
            time.sleep(0.01)
        multiprocessing.active_children()[0].kill()

    threading.Thread(target=kill_the_second_run, daemon=True).start()
    assert "BF16-seed2 failed" in cli(*COMPARE, status=2).err
    first = runs()
    assert "status -9" in first["BF16-seed2"]["error"]

    monkeypatch.setattr(comparison, "_train_apart", comparison._train)
    table = cli(*COMPARE).out
    baseline, reseeded, quantized = (runs()[name] for name in NAMES)
    assert (baseline, quantized) == (first[NAMES[0]], first[NAMES[2]])
    assert quantized["losses"] == toy.losses(tmp_path / "out" / NAMES[2])
    assert not list(tmp_path.rglob("checkpoints"))
    assert any(choice.startswith(NAMES[2]) for choice in quantized["projections"])
    for name, run in (NAMES[1], reseeded), (NAMES[2], quantized):
        assert run["held_out_loss"] != baseline["held_out_loss"]
        assert run["held_out_loss"] < 0.75 * run["losses"][0]
        gap = 100 * (run["held_out_loss"] / baseline["held_out_loss"] - 1)
        assert any(name in row and f"{gap:+.2f}%" in row for row in table.splitlines())
    early, late = quantized["memory"]
    assert (early["step"], late["step"]) == (4, 40)
    assert late["device_mib"] == pytest.approx(early["device_mib"], rel=0.05)
    assert late["host_mib"] == pytest.approx(early["host_mib"], rel=0.05)

    (tmp_path / "moved").mkdir()
    shutil.copy(tmp_path / "out" / "compare.json", tmp_path / "moved")
    cli("compare", "compare.recipes=[]", "out_dir=moved")
    plot = (tmp_path / "moved" / "compare.png").read_bytes()
    assert plot.startswith(b"\x89PNG")
    assert plot == (tmp_path / "out" / "compare.png").read_bytes()

    before = toy.contents(tmp_path)
    with pytest.raises(ValueError, match="train.steps was 40 and is now 41"):
        comparison.compare(toy.config("train.steps=41", name="compare"), tmp_path / "out")
    assert toy.contents(tmp_path) == before


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("compare.recipes=[Delayed]", "Did you mean 'DelayedScaling'"),
        ("compare.recipes=[]", "no .*compare.json to draw"),
        ("compare.seeds=0", "how many seeds"),
        ("compare.seeds=[0,1]", "how many seeds"),
        ("compare.recipes=[{recipe: BF16}]", "has the label None"),
        ("compare.recipes=[{label: ../up}]", "It names a folder"),
        ("compare.recipes=[{label: bf16}]", "Two runs .* called bf16"),
        ("compare.recipes=[{label: auto},auto]", "Two runs .* called auto"),
        ("compare.recipes=[{label: a, recipie: BF16}]", "In the entry a .*recipie"),
        ("compare.recipes=[{label: a, DelayedScaling: {margin: -1}}]", "In the entry a .*margin"),
        ("train.schedule=linear", "cosine or wsd"),
        ("data.held_out=0", "needs a share above 0"),
        ("data.held_out=0.001", "one sample takes 17"),
    ],
)
def test_bad_input_is_refused_before_any_run(tmp_path, override, message):
    with pytest.raises(ValueError, match=message):
        comparison.compare(toy.config(override, name="compare"), tmp_path)
    assert list(tmp_path.iterdir()) == []


@pytest.fixture
def trained(monkeypatch):
    """Stands in for training: the config of each run, whose loss tells its recipe and its seed."""
    configs = {}

    def train(cfg, folder):
        configs[folder.name] = cfg
        seed = cfg.train.seed
        loss = (2 + seed) * (1 if cfg.te.recipe == "BF16" else 1 + (seed - 4) / 100)
        result = json.loads(OLD.read_text())["runs"]["BF16"]
        del result["settings"]
        return {**result, "held_out_loss": loss}

    monkeypatch.setattr(comparison, "_train_apart", train)
    return configs


def test_runs_are_paired_by_seed_and_more_seeds_can_be_added(cli, trained):
    cli(*COMPARE, "train.seed=5", "compare.seeds=2")
    assert list(trained) == ["BF16", NAMES[2], "BF16-seed2", f"{NAMES[2]}-seed2"]
    trained.clear()
    printed = cli(*COMPARE, "train.seed=5", "compare.seeds=3").out
    assert {name: cfg.train.seed for name, cfg in trained.items()} == {
        "BF16-seed3": 7,
        f"{NAMES[2]}-seed3": 7,
    }
    # The gaps are 1, 2 and 3%, and Student's t with two degrees of freedom is 4.303.
    summary = rf"{NAMES[2]} +3 +\+2\.00% +-0\.48 to \+4\.48%"
    assert re.search(summary, printed)
    assert re.search(rf"{NAMES[2]}-seed3 .* \+3\.00%", printed)
    trained.clear()
    assert re.search(summary, cli(*COMPARE, "train.seed=5", "compare.seeds=1").out)
    assert "train.seed was 5 and is now 6" in cli(*COMPARE, "train.seed=6", status=2).err
    assert not trained


def test_a_comparison_from_the_last_release_is_drawn_and_carried_on(cli, trained, tmp_path):
    shutil.copytree(OLD.parent, tmp_path / "out")
    printed = cli("compare", "compare.recipes=[]", "out_dir=out").out
    assert re.search(r"BF16-seed2 +2\.9741 +3\.4184 +\+2\.38%", printed)
    assert re.search(r"DelayedScaling +3\.0094 +3\.3461 +\+0\.22%", printed)
    cli("compare", *toy.RUN, "compare.recipes=[DelayedScaling]", "compare.seeds=2", "out_dir=out")
    assert list(trained) == ["DelayedScaling-seed2"]
    old, new = (json.loads(path.read_text()) for path in (OLD, tmp_path / "out" / OLD.name))
    del new["runs"]["DelayedScaling-seed2"]
    assert new == old


def test_the_study_gives_each_contender_its_own_te_keys(cli, trained):
    study = "compare", "--config-name", "study", *toy.RUN, "compare.seeds=2", "out_dir=out"
    cli(*study, "te.rules=[{match: down, recipe: BF16}]", "compare.recipes.1=DelayedScaling")
    delayed, plain = trained["delayed-seed2"].te, trained["DelayedScaling"].te
    assert delayed.recipe == plain.recipe == "DelayedScaling"
    assert delayed.DelayedScaling.accumulation == "fast" != plain.DelayedScaling.accumulation
    assert [delayed.rules[0].match, plain.rules[0].match] == ["embed", "down"]
    assert (trained["none"].te.rules, len(trained)) == ([], 10)
    changed = "compare.recipes=[{label: delayed, recipe: DelayedScaling}]"
    assert "run of delayed with other settings" in cli(*study, changed, status=2).err


@pytest.mark.parametrize("seed", range(5))
def test_the_interval_is_that_of_a_t_test(seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(0.2, 0.3, rng.integers(2, 30)).tolist()
    gaps, expected = results.Gaps(values), stats.ttest_1samp(values, 0).confidence_interval(0.95)
    assert (gaps.mean - gaps.margin, gaps.mean + gaps.margin) == pytest.approx(tuple(expected))


def test_a_run_that_diverged_is_not_averaged_away(tmp_path, capsys):
    run = json.loads(OLD.read_text())["runs"]["BF16"]
    runs = {f"{x}{seed}": run for seed in ("", "-seed2", "-seed3") for x in ("BF16", "a", "b")}
    runs |= {"a-seed2": {**run, "held_out_loss": None}, "b-seed2": {"error": "No memory."}}
    comparison_report.show({"baseline": "BF16", "runs": runs}, tmp_path)
    printed = capsys.readouterr().out
    assert re.search(r"a +3 +- +not finite with 1 of the seeds", printed)
    assert re.search(r"b +2 +\+0\.00% +\+0\.00 to \+0\.00%", printed)
    assert (tmp_path / "compare.png").exists()
