"""GPT-2 in plain Linen, with its tied head of 50,257 words, under `te-plugin run`."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import entropy

import toy

HERE = Path(__file__).parent / "gpt2"
TEXT = Path("/usr/share/doc/python3.11/html/_sources")
LAUNCHER = ["-m", "te_plugin.cli.main", "run"]


def losses(done):
    return np.float64(re.findall(r"step \d+ loss (\S+)", done.stdout))


def row_of(kind, done):
    (row,) = (line for line in done.stderr.splitlines() if re.search(rf"\s{kind}\s", line))
    return row


@pytest.fixture
def tokens(python, tmp_path):
    """GPT2_TOKENS names a file that tokens.py wrote, for a machine that cannot download."""
    if given := os.environ.get("GPT2_TOKENS"):
        return Path(given).resolve()
    if not TEXT.is_dir():
        pytest.skip("needs the data of Debian's python3.11-doc")
    python(HERE / "tokens.py", TEXT, tmp_path / "tokens.npy")
    return tmp_path / "tokens.npy"


@pytest.mark.gpu
@pytest.mark.slow
def test_its_loss_follows_stocks_for_200_steps(spawn, tokens):
    program, optimized = [HERE / "train.py", tokens], {"JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}
    started = [spawn(*prefix, *program, **optimized) for prefix in ([], LAUNCHER)]
    stock, ours = map(toy.finish, started)
    expected, found = (losses(done).reshape(10, 20).mean(1) for done in (stock, ours))
    print(stock.stderr, ours.stderr, expected, found, sep="\n")
    # Only a model that reads the context can beat the entropy of the words' frequencies.
    assert "124M parameters" in ours.stderr and found[-1] < entropy(np.bincount(np.load(tokens)))
    np.testing.assert_allclose(found, expected, rtol=0.01)
    assert re.search(r"Float8CurrentScaling\s+cuda", row_of("cross_entropy", ours))
    assert re.search(r"c_fc\s.*Float8CurrentScaling\s+cuda", ours.stderr)
