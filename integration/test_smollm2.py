"""The example of docs/fine-tune.md, under `te-plugin run` and through to its export."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

import toy

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent / "smollm2"
TEXT = Path(__file__).parents[1] / "LICENSE"
FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]


def dtypes(folder):
    with safe_open(folder / "model.safetensors", "np") as file:
        return {name: file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118


def test_lora_grpo_and_export(spawn, tmp_path):
    def run(*arguments):
        return toy.finish(spawn(*arguments, JAX_DISABLE_MOST_OPTIMIZATIONS="0"))

    download = pytest.importorskip("huggingface_hub").hf_hub_download
    (base,) = {Path(download("HuggingFaceTB/SmolLM2-135M", name)).parent for name in FILES}
    launcher = ["-m", "te_plugin.cli.main", "run", "--config", HERE / "te.yaml"]
    sizes = ["--lora-steps=4", "--grpo-steps=1", "--length=16"]
    done = run(*launcher, HERE / "train.py", base, TEXT, "tuned", *sizes)
    start, tuned, merged = np.float64(re.findall(r"held-out loss (\S+)", done.stdout))
    assert max(tuned, merged) < start
    # The old log-probabilities and the new ones have the same numerics.
    assert re.findall(r"outside the clip (\d+)%", done.stdout) == ["0"]
    assert set(re.findall(r"/lora_[ab] +dense +(\S+)", done.stderr)) == {"BF16"}

    run(HERE / "export.py", HERE / "te.yaml", "tuned", "served")
    stored, served = dtypes(base), dtypes(tmp_path / "served")
    assert dtypes(tmp_path / "tuned") == stored
    assert {name for name in served if not name.endswith("_scale")} == stored.keys()
    assert list(served.values()).count("F8_E4M3") == 7 * 30
    config = json.loads((tmp_path / "served" / "config.json").read_text())
    assert config["model_type"] == "llama" and "quantization_config" in config
