import json
import multiprocessing
import shutil
import threading
import time

import pytest

from te_plugin.demo import comparison

import toy

pytestmark = toy.cpu_only
COMPARE = ("compare", *toy.RUN, "compare.recipes=[float8currentscaling]", "out_dir=out")
NAMES = ["BF16", "BF16-seed2", "Float8CurrentScaling"]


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
        ("data.held_out=0", "needs a share above 0"),
        ("data.held_out=0.001", "one sample takes 17"),
    ],
)
def test_bad_input_is_refused_before_any_run(tmp_path, override, message):
    with pytest.raises(ValueError, match=message):
        comparison.compare(toy.config(override, name="compare"), tmp_path)
    assert list(tmp_path.iterdir()) == []
