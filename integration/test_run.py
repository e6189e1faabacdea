"""`te-plugin run` on programs that know nothing of it."""

import re
import sys

import pytest

from te_plugin.cli import run
from te_plugin.errors import UsageError

import toy

PROGRAM = """
import os, sys
assert not {"jax", "flax", "hydra"} & set(sys.modules)
os.environ["JAX_DEFAULT_PRNG_IMPL"] = "rbg"
from flax import linen as nn
from jax import grad, jit
import jax, helper
assert jax.config.jax_default_prng_impl == "rbg"
jax.config.update("jax_num_cpu_devices", 3)

traces = []

@jit
def step(w, x):
    traces.append(1)
    return w - 0.1 * grad(lambda w: ((x @ w) ** 2).mean())(w)

w = x = helper.START
for _ in range(3):
    w = jax.numpy.asarray(step(jax.numpy.asarray(w), x))
print(__name__, sys.argv[1:], len(traces), jax.device_count())
sys.exit(7)
"""
HELPER = "import numpy\nSTART = numpy.linspace(-1, 1, 256, dtype='float32').reshape(16, 16)"


def test_the_program_keeps_its_arguments_output_and_status(python, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "train.py").write_text(PROGRAM)
    (tmp_path / "code" / "helper.py").write_text(HELPER)
    ours = "te.recipe=DelayedScaling", "--preview", "h100", "te.fallback=error"
    theirs = ["--config", "x", "te.recipe=none", "-m"]
    done = python(*toy.CLI, "run", *ours, "code/train.py", *theirs, status=7)
    assert done.stdout == f"__main__ {theirs} 1 3\n"
    assert done.stderr.count("te_plugin:") == 1
    assert "w     dense  DelayedScaling  cuda" in done.stderr


def test_a_module_that_takes_no_gradient(python, tmp_path):
    (tmp_path / "tool.py").write_text("import sys; print(sys.argv[1:])")
    done = python(*toy.CLI, "run", "-m", "tool", "--help")
    assert done.stdout == "['--help']\n"
    assert "nothing was swapped: the program took no gradient" in done.stderr


TWO_PROCESSES = """
import sys, jax, numpy as np
address, count, number = (word.partition("=")[2] for word in sys.argv[1:])
jax.config.update("jax_enable_preemption_service", False)
jax.distributed.initialize(
    address, int(count), int(number), None, "deactivate", coordinator_bind_address=address
)
mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
whole, split = (jax.NamedSharding(mesh, spec) for spec in (jax.P(), jax.P("data")))
step = jax.jit(jax.value_and_grad(lambda w, x: (x @ w).max()), in_shardings=(whole, split))
for size in (1, 1, 10):
    rows = np.full((8, 16), size * (1 + int(number)), np.float32)
    x = jax.make_array_from_process_local_data(split, rows)
    print("loss", round(float(step(np.eye(16, dtype=np.float32), x)[0])))
"""


@pytest.mark.slow
def test_two_processes_share_their_scales_and_one_reports(pair, tmp_path):
    (tmp_path / "train.py").write_text(TWO_PROCESSES)
    ours = "te.recipe=DelayedScaling", "te.backend=reference", "te.fallback=error"
    for number, done in enumerate(pair(*toy.CLI, "run", *ours, "train.py")):
        # The last step saturates at the amax that process 1 saw before.
        assert re.findall(r"loss (\d+)", done.stdout) == ["2", "2", "2"]
        assert done.stderr.count("te_plugin:") == 1 - number


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("jax.clear_caches", lambda: None)
    (tmp_path / "a.py").write_text("print('started')")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "Name the program"),
        (("te.recipe=BF16", "-m"), "Name the program"),
        (("b.py",), "Cannot read the script 'b.py'"),
        (("-m", "no_such_package.train"), "There is no module"),
        (("-m", "json.trian"), "There is no module"),
        (("-m", "html"), "There is no module"),
        ((".",), "Cannot read the script"),
        (("te.recipe=Delayed", "a.py"), "Did you mean 'DelayedScaling'"),
        (("te.recipie=BF16", "a.py"), "Did you mean 'recipe'"),
        (("steps=3", "a.py"), "go after its name"),
        (("te.rules=[{match: a", "a.py"), "Cannot read 'te.rules"),
        (("te.recipe=${nowhere}", "a.py"), "nowhere"),
        (("--preview", "h1", "a.py"), "Choose from: a100"),
        (("--previw=h100", "a.py"), "unrecognized arguments: --previw"),
        (("--config", "none.yaml", "a.py"), "Cannot read none.yaml"),
        (("--config", "", "a.py"), "--config is empty"),
        (("te.recipe=off", "a.py"), "Write `recipe: none`"),
        (("te.recipe=", "a.py"), "Write `recipe: none`"),
        (("--config", ".", "a.py"), "Is a directory"),
    ],
)
def test_bad_arguments_get_one_message_before_the_program_starts(cli, script, arguments, message):
    printed = cli("run", *arguments, status=2)
    assert not printed.out and message in printed.err and printed.err.count("\n") == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize(
    "text",
    [
        "recipe: DelayedScaling\r\nname: é\r\n",
        "---\nwho: é\nte:\n  recipe: DelayedScaling\n  name: ${who}\n",
    ],
)
def test_keys_come_from_a_file_and_then_the_line(
    cli, script, tmp_path, monkeypatch, text, encoding
):
    installed = []
    monkeypatch.setattr(run, "Installation", lambda settings, gpu: installed.append(settings))
    (tmp_path / "te.yaml").write_bytes(text.encode(encoding))
    keys = "te.DelayedScaling.margin=2", "te.rules=[{match:head,recipe:none}]"
    assert cli("run", "--config=te.yaml", *keys, "a.py").out == "started\n"
    (settings,) = installed
    assert (settings.name, settings.recipe.margin) == ("é", 2)
    assert settings.recipe_for("lm_head").name == "none"


@pytest.fixture
def settings_of(cli, script, tmp_path, monkeypatch):
    installed = []
    monkeypatch.setattr(run, "Installation", lambda settings, gpu: installed.append(settings))

    def read(text, *keys):
        (tmp_path / "te.yml").write_text(text)
        cli("run", "--config", "te.yml", *keys, "a.py")
        return installed.pop()

    return read


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *((text, "selects nothing") for text in ("", "# recipe: BF16", "---", "te: {}", "rules:")),
        *((text, "selects nothing") for text in ("none", "BF16:", "defaults: [schema]")),
        *((text, "Write `recipe: none`") for text in ("off", "te: off", "te: null", "te: ???")),
        *((f"recipe: {word}", "Write `recipe: none`") for word in ("off", "no", "null", "")),
        ("a: false\nte: ${a}", "Write `recipe: none`"),
        ("recipe: ???", "Missing mandatory value"),
        ("recipe:BF16", "Did you mean 'recipe'"),
        ("te:\nrecipe: BF16", "Indent its keys"),
        ("te:\n  name: a\nrecipe: BF16", "indented under `te:`"),
        ("te:\n  name: a\nrecipe: off", "indented under `te:`"),
        ("te:\n  recipe: auto\nrules: [{match: a, recipe: none}]", "indented under `te:`"),
        ("te:\n  recipe: DelayedScaling\nDelayedScaling: {margin: 1}", "indented under `te:`"),
        ("DelayedScaling: {margin: wide}", "margin"),
        ("defaults: [_self_, {te: default}]\nte: {recipe: none}", "Put `_self_` last"),
        ("defaults: [unwanted]\nte: {name: a}", "unwanted.yaml, te is False"),
        ("defaults: [bsae]\nte: {name: a}", "bsae"),
    ],
)
def test_a_file_never_means_auto_by_accident(cli, script, tmp_path, text, message):
    (tmp_path / "te.yaml").write_text(text)
    (tmp_path / "unwanted.yaml").write_text("te: off")
    printed = cli("run", "--config", "te.yaml", "te.fallback=error", "a.py", status=2)
    assert not printed.out and message in printed.err and printed.err.count("\n") == 1


@pytest.mark.parametrize(
    "text",
    [
        "te: BF16",
        "mine: {recipe: BF16}\nte: ${mine}",
        "recipe: BF16\nrules:\nDelayedScaling:\n  # margin: 1",
        "recipe: BF16\nte:\n  recipe: ${recipe}",
        "te: {recipe: BF16}\nname: a\nrecipe: sft\nbackend: nccl\nout: ${now:%Y}",
        "defaults: [default, _self_]\nrecipe: BF16",
        "defaults: [{te: default}, base, _self_]\nte: {name: a}",
        "defaults: [stored_by_the_program, _self_]\nte: {recipe: BF16}",
    ],
)
def test_the_ways_to_name_a_recipe_in_a_file(settings_of, tmp_path, text):
    (tmp_path / "base.yaml").write_text("te: {recipe: BF16}", "utf-16")
    settings = settings_of(text, "te.fallback=error")
    assert (settings.recipe.name, settings.fallback) == ("BF16", "error")


@pytest.mark.parametrize("margin", ["${oc.env:MARGIN}", "'2'", "2.0"])
def test_the_schema_converts_a_files_values(settings_of, monkeypatch, margin):
    monkeypatch.setenv("MARGIN", "2")
    assert (
        settings_of(
            f"te:\n  DelayedScaling:\n    margin: {margin}", "te.recipe=DelayedScaling"
        ).recipe.margin
        == 2
    )


HYDRA_APP = """
import sys
assert not {"jax", "hydra"} & set(sys.modules)
import hydra
hydra.main(".", "app", version_base="1.3")(lambda cfg: print(cfg.te.recipe, cfg.steps))()
"""


def test_the_program_may_be_a_hydra_app_with_the_same_file(python, tmp_path):
    (tmp_path / "app.py").write_text(HYDRA_APP)
    (tmp_path / "app.yaml").write_text(
        "defaults: [{te: default}, _self_]\nte: {recipe: BF16}\nsteps: 1"
    )
    done = python(*toy.CLI, "run", "--config", "app.yaml", "app.py", "steps=2")
    assert done.stdout == "BF16 2\n" and "defaults list" not in done.stderr


def test_the_names_to_keep_stock_are_checked_before_the_program_starts(script):
    with pytest.raises(UsageError, match="no regular expression"):
        run.prepare(["--stock", "(", "a.py"])
