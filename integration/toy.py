"""The smallest run of the demo that still learns. Tests share it, and so its compiled programs."""

import contextlib
import functools
import json
import resource
import subprocess
from pathlib import Path

import hydra
import jax
import pytest
from omegaconf import OmegaConf

from te_plugin.config import conf_folder
from te_plugin.recipe import RECIPES, from_name

CLI = ("-m", "te_plugin.cli.main")
STEPS = 40
# Any English that never changes would do.
TEXT = Path(__file__).parents[1] / "LICENSE"
SIZES = ("model.layers=1", "model.width=32", "model.mlp_width=32", "model.context=16")
RUN = (
    *SIZES,
    "train.batch_size=8",
    f"train.steps={STEPS}",
    "train.learning_rate=0.02",
    f"data.path='{TEXT}'",
)
QUANTIZED = [name for name in RECIPES if from_name(name).casts]

cpu_only = pytest.mark.skipif(jax.default_backend() != "cpu", reason="compares runs on the CPU")


@functools.cache
def _defaults(name):
    with hydra.initialize_config_dir(str(conf_folder() / "demo"), version_base="1.3"):
        return hydra.compose(name)


def config(*overrides, name="config"):
    return OmegaConf.merge(
        _defaults(name), OmegaConf.from_dotlist([*RUN, "out_dir=run", *overrides])
    )


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def losses(folder):
    return [line["loss"] for line in metrics(folder)]


def finish(process, status=0):
    out, err = process.communicate(timeout=1800)
    assert status is None or process.returncode == status, out + err
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def srun(task):
    """The environment that srun gives one of two tasks, on a node that is this machine."""
    job = {"SLURM_JOB_ID": "1", "SLURM_NTASKS": "2", "SLURM_STEP_NODELIST": "127.0.0.1"}
    return {**job, "SLURM_PROCID": str(task), "SLURM_LOCALID": str(task)}


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@contextlib.contextmanager
def files_limited_to(size):
    """Longer writes fail in the kernel, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
