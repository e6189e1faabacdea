import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "your-stack.md").read_text(), re.S)


@pytest.mark.parametrize("number", range(len(EXAMPLES)))
def test_the_examples_run(number, registries):
    if "transformers" in EXAMPLES[number]:
        pytest.importorskip("transformers.models.gpt2.modeling_flax_gpt2")
    assert "assert " in EXAMPLES[number]
    exec(EXAMPLES[number], {"__name__": __name__})


def test_ci_runs_the_readmes_test_command():
    (command,) = re.findall(r"^python3 .*pytest.*$", (ROOT / "README.md").read_text(), re.M)
    assert command in (ROOT / ".ci" / "run").read_text()
