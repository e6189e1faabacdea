import shutil
import site
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
CONFIG = """
defaults: [{te: default}, _self_]
te: {recipe: Float8CurrentScaling}
model: {_target_: te_plugin.build, cls: flax.linen.Dense, te: "${te}", features: 8}
"""


def check_hydra_app(python, folder, interpreter):
    shutil.copy(ROOT / "integration" / "hydra_app.py", folder / "app.py")
    (folder / "config.yaml").write_text(CONFIG)

    def results(*overrides):
        lines = python("app.py", *overrides, interpreter=interpreter).stdout.splitlines()
        return [line.split()[1:] for line in lines if line.startswith("RESULT")]

    (from_yaml,) = results()
    stock, swapped = results("--multirun", "te.recipe=none,Float8CurrentScaling")
    assert from_yaml == swapped
    assert float(swapped[2]) == pytest.approx(float(stock[2]), rel=0.1)
    assert swapped[2] != stock[2]
    assert results("te.recipe=BF16", "model.features=4")[0][:2] == ["BF16", "4"]


def test_a_hydra_app_finds_this_install(python, tmp_path):
    check_hydra_app(python, tmp_path, sys.executable)


def test_a_wheel_built_with_no_cuda_installs_and_trains(python, tmp_path, monkeypatch):
    pytest.importorskip("scikit_build_core")
    monkeypatch.setenv("TE_PLUGIN_CUDA", "off")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    build = (
        "import os, sys; os.chdir(sys.argv[1]); sys.path.insert(0, 'csrc'); import build_backend"
    )
    python("-c", f"{build}; build_backend.build_wheel(sys.argv[2])", ROOT, tmp_path)
    (wheel,) = tmp_path.glob("te_plugin-*-py3-none-any.whl")

    # The new environment borrows the dependencies. Path files of this one are not read there.
    venv.create(tmp_path / "env", with_pip=True)
    interpreter = tmp_path / "env" / "bin" / "python"
    python("-m", "pip", "install", "--no-deps", "--no-index", wheel, interpreter=interpreter)
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))

    where = python("-c", "import te_plugin; print(te_plugin.__file__)", interpreter=interpreter)
    assert where.stdout.startswith(str(packages))
    command = tmp_path / "env" / "bin" / "te-plugin"
    assert "TE_PLUGIN_CUDA=on" in python(command, "doctor", interpreter=interpreter).stdout
    options = "model.layers=1", "train.steps=2", "te.recipe=Float8CurrentScaling"
    assert "Final loss" in python(command, "train", *options, interpreter=interpreter).stdout
    check_hydra_app(python, tmp_path, interpreter)
