"""model=llama1b through the commands, with a tokenizer and packed documents."""

import json
import re
import shutil
from pathlib import Path

import hydra
import jax
import pytest
import tokenizers

from te_plugin.config import conf_folder
from te_plugin.demo import comparison
from te_plugin.demo.job import Job

import toy

pytestmark = toy.cpu_only
SHRUNK = (
    *("model=llama1b", *toy.SIZES, "model.heads=4", "model.kv_heads=2", "model.vocabulary=1"),
    *("train.steps=30", "train.learning_rate=0.02", "data.path=text"),
)
TOKENIZED = (*SHRUNK, "data.tokenizer=300.json")


@pytest.fixture(autouse=True)
def text_and_tokenizers(tmp_path):
    (tmp_path / "text").mkdir()
    for number, paragraph in enumerate(toy.TEXT.read_text().split("\n\n")):
        (tmp_path / "text" / f"{number}.txt").write_text(paragraph)
    for size in (300, 301, 400):
        made = tokenizers.ByteLevelBPETokenizer()
        made.train([str(toy.TEXT)], vocab_size=size, show_progress=False)
        made.save(str(tmp_path / f"{size}.json"))


def test_it_has_the_published_number_of_parameters():
    with hydra.initialize_config_dir(str(conf_folder() / "demo"), version_base="1.3"):
        job = Job(hydra.compose("config", ["model=llama1b"]))
    params = jax.eval_shape(lambda: job.init(job.stock_model))
    assert sum(x.size for x in jax.tree.leaves(params)) == 1_235_814_400
    assert job.batch_shape.documents.shape == (4, 4097)


def test_the_pass_sees_its_loss_and_its_document_ids(cli):
    report = cli("explain", "model=llama1b", "model.layers=1", "--preview", "h100").out
    assert "flash attention, causal, ids" in report
    assert re.search(r"cross_entropy +Float8CurrentScaling +cuda", report)


@pytest.mark.slow
def test_it_trains_and_resumes_only_with_its_own_tokenizer(cli, tmp_path):
    command = "train", *TOKENIZED, "te.recipe=DelayedScaling", "out_dir=runs/a"
    first = cli(*command, "train.checkpoint_every=20").out
    assert re.search(r"in [\d,]+ tokens, \d\d packed document", first)
    folder = tmp_path / "runs" / "a"
    losses = toy.losses(folder)
    assert sum(losses[-5:]) / 5 < 0.8 * losses[0]

    (folder / "checkpoints" / "30").rename(tmp_path / "last")
    before = toy.contents(folder)
    for override, message in [
        ("data.tokenizer=301.json", "another tokenizer. Add train.resume=true"),
        ("data.tokenizer=400.json", "vocabulary was 384 and is now 512; data.tokenizer is another"),
        ("data.tokenizer=gone.json", "'gone.json' does not exist"),
        ("data.packed=false", "data.packed was True and is now False"),
    ]:
        (line,) = cli(*command, override, status=2).err.splitlines()
        assert message in line
    assert toy.contents(folder) == before
    shutil.move(tmp_path / "300.json", tmp_path / "moved.json")
    assert "Resumed from step 20" in cli(*command, "data.tokenizer=moved.json").out
    assert toy.losses(folder) == losses

    (tmp_path / "last").rename(folder / "checkpoints" / "500")
    manual = (Path(__file__).parents[1] / "docs" / "training.md").read_text()
    exec(re.findall(r"```python\n(.*?)```", manual, re.S)[0], found := {})
    assert found["params"]["embed"]["embedding"].shape == (384, 32)


@pytest.mark.slow
def test_the_monitor_sees_a_model_whose_loss_is_swapped(cli, tmp_path):
    cli("train", *TOKENIZED, "te.recipe=DelayedScaling", "out_dir=a", "train.monitor_every=30")
    assert "layer_0/key" in (tmp_path / "a" / "monitor" / "30.txt").read_text()


@pytest.mark.slow
def test_bytes_in_a_larger_vocabulary_train_alike_on_a_mesh(cli, tmp_path):
    command = "train", *SHRUNK, "model.vocabulary=1000", "train.steps=4", "te.recipe=BF16"
    cli(*command, "out_dir=one")
    cli(*command, "out_dir=four", "mesh.fsdp=2", "mesh.tp=2")
    assert toy.losses(tmp_path / "four") == pytest.approx(toy.losses(tmp_path / "one"), rel=0.01)
    assert "model.kv_heads is 2" in cli(*command, "mesh.tp=4", status=2).err
    assert "a divisor of model.heads, 4" in cli(*command, "model.kv_heads=3", status=2).err


@pytest.mark.slow
def test_bench_and_compare_count_tokens(cli, tmp_path, monkeypatch):
    table = cli("bench", *TOKENIZED, "bench.recipes=[Float8CurrentScaling]", "bench.layouts=[]").out
    error = next(line for line in table.splitlines() if "Float8Cur" in line).split()[-1]
    assert 0.01 < float(error) < 0.3
    monkeypatch.setattr(comparison, "_train_apart", comparison._train)
    table = cli("compare", *TOKENIZED, "compare.recipes=[BF16]", "out_dir=out").out
    assert "4 x 16 tokens" in table
    run = json.loads((tmp_path / "out" / "compare.json").read_text())["runs"]["BF16"]
    assert run["held_out_loss"] < 0.9 * run["losses"][0]
