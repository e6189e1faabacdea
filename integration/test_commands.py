import json
import statistics

import pytest

CLI = ("-m", "te_plugin.cli.main")
TOY = ("model.layers=1", "model.context=16", "train.batch_size=4")


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_stock_and_swapped_training_reach_the_same_loss(python, tmp_path):
    recipes = "te.recipe=none,Float8CurrentScaling,DelayedScaling"
    python(*CLI, "train", "--multirun", recipes, "model=tiny", "train.steps=40", "out_dir=sweep")
    runs = [metrics(tmp_path / "sweep" / str(job)) for job in range(3)]
    stock, *swapped = ([line["loss"] for line in run] for run in runs)
    assert [line["step"] for line in runs[0]] == list(range(1, 41))
    assert all(line["tokens_per_s"] > 0 for line in runs[0])
    assert stock[-1] < 0.7 * stock[0]
    for losses in swapped:
        assert losses != stock
        assert statistics.mean(losses[-10:]) == pytest.approx(
            statistics.mean(stock[-10:]), rel=0.02
        )
    assert swapped[0] != swapped[1]


def test_doctor_explain_and_bench(python, tmp_path):
    doctor = python(*CLI, "doctor").stdout
    assert all(word in doctor for word in ("cuBLASLt", "XLA_FLAGS", "extension", "DelayedScaling"))
    assert "native, on cuda" in doctor or "pip install 'jax[cuda13]'" in doctor
    report = python(*CLI, "explain", "model=1b", "te.recipe=Float8CurrentScaling").stdout
    assert "layer_19/down" in report
    assert "lookup table" in report
    table = python(*CLI, "bench", *TOY, "bench.recipes=[Float8CurrentScaling]").stdout
    error = next(line for line in table.splitlines() if "Float8Cur" in line).split()[-1]
    assert 0.01 < float(error) < 0.3
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trian"], "Did you mean 'train'"),
        (["train", "te.recipe=Float8Current"], "Did you mean 'Float8CurrentScaling'"),
        (["train", "te.bakend=cuda"], "Did you mean 'te.backend'"),
        (["train", "data.path=missing.txt"], "'missing.txt' does not exist"),
        (["train", "train.steps=0"], "train.steps is 0"),
        (["explain", "te.rules=[{match:qeury,recipe:none}]"], "matches no layer"),
    ],
)
def test_bad_input_gets_one_line(python, arguments, message):
    (line,) = python(*CLI, *arguments, status=2).stderr.splitlines()
    assert message in line
