import shutil
import site
import sys
import venv
import zipfile
from pathlib import Path

import pytest

import toy

ROOT = Path(__file__).parents[1]
CONFIG = """
defaults: [{te: default}, _self_]
te: {recipe: Float8CurrentScaling}
model: {_target_: te_plugin.build, cls: flax.linen.Dense, te: "${te}", features: 8}
"""


def app_results(python, folder, *overrides, interpreter=sys.executable):
    shutil.copy(ROOT / "integration" / "hydra_app.py", folder / "app.py")
    (folder / "config.yaml").write_text(CONFIG)
    lines = python("app.py", *overrides, interpreter=interpreter).stdout.splitlines()
    return [line.split()[1:] for line in lines if line.startswith("RESULT")]


def test_a_hydra_app_finds_this_install(python, tmp_path):
    sweep = "--multirun", "te.recipe=none,Float8CurrentScaling", "model.features=4"
    stock, swapped = app_results(python, tmp_path, *sweep)
    assert swapped[:2] == ["Float8CurrentScaling", "4"]
    assert float(swapped[2]) == pytest.approx(float(stock[2]), rel=0.1)
    assert swapped[2] != stock[2]


def build(python, kind, source, folder):
    script = (
        "import os, sys; os.chdir(sys.argv[1]); sys.path.insert(0, 'csrc'); import build_backend"
    )
    python(
        "-c",
        f"{script}; build_backend.build_{kind}(sys.argv[2])",
        source,
        folder,
        TE_PLUGIN_CUDA="off",
    )
    (built,) = folder.glob("te_plugin-*.whl" if kind == "wheel" else "te_plugin-*.tar.gz")
    return built


def install(python, folder, *arguments, **variables):
    """Makes an environment in the folder, and returns its Python."""
    venv.create(folder / "env", symlinks=True)
    interpreter = folder / "env" / "bin" / "python"
    python("-m", "pip", "--python", interpreter, "install", "--no-compile", *arguments, **variables)
    return interpreter


def check_use(python, folder, interpreter, recipe):
    where = python("-c", "import te_plugin; print(te_plugin.__file__)", interpreter=interpreter)
    assert where.stdout.startswith(str(folder / "env"))
    options = *toy.RUN, f"te.recipe={recipe}", "out_dir=run"
    python(interpreter.with_name("te-plugin"), "train", *options, interpreter=interpreter)
    losses = toy.losses(folder / "run")
    assert losses[-1] < 0.7 * losses[0]
    (from_yaml,) = app_results(python, folder, interpreter=interpreter)
    assert from_yaml[:2] == ["Float8CurrentScaling", "8"]


def doctor(python, interpreter):
    return python(interpreter.with_name("te-plugin"), "doctor", interpreter=interpreter).stdout


@pytest.fixture(autouse=True)
def _no_path_to_the_checkout(monkeypatch):
    pytest.importorskip("scikit_build_core")
    monkeypatch.delenv("PYTHONPATH", raising=False)


def test_a_wheel_built_from_the_sdist_with_no_cuda_installs_and_trains(python, tmp_path):
    python("-m", "tarfile", "--extract", build(python, "sdist", ROOT, tmp_path))
    (source,) = tmp_path.glob("te_plugin-*/")
    assert (source / "csrc" / "CMakeLists.txt").exists()
    wheel = build(python, "wheel", source, tmp_path)
    assert wheel.name.endswith("py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {"py.typed", "LICENSE"} <= {Path(name).name for name in archive.namelist()}

    # The new environment borrows the dependencies. Path files of this one are not read there.
    interpreter = install(python, tmp_path, "--no-deps", "--no-index", wheel)
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    assert "TE_PLUGIN_CUDA=on" in doctor(python, interpreter)
    check_use(python, tmp_path, interpreter, "none")


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_pip_installs_it_with_its_dependencies(python, tmp_path, source):
    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("this is no git checkout")
    package = f"git+{ROOT.as_uri()}" if source == "git" else build(python, source, ROOT, tmp_path)
    interpreter = install(python, tmp_path, package, TE_PLUGIN_CUDA="off")
    check_use(python, tmp_path, interpreter, "Float8CurrentScaling")


@pytest.mark.slow
@toy.cpu_only
def test_a_wheel_with_the_extension_trains_where_there_is_no_gpu(python, tmp_path):
    python("-m", "pip", "wheel", "--no-deps", ROOT, TE_PLUGIN_CUDA="on")
    (wheel,) = tmp_path.glob("te_plugin-*linux*.whl")
    interpreter = install(python, tmp_path, wheel)
    assert "TE_PLUGIN_CUDA=on" not in doctor(python, interpreter)
    check_use(python, tmp_path, interpreter, "Float8CurrentScaling")
