"""The manual's examples run and print what it shows, and its links lead somewhere.

A `python` block is run, and a `py` block is a fragment. A `text` block is what its page prints.
"""

import re
from pathlib import Path

import jax
import pytest

from helpers import nnx_or_skip

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(DOCS.rglob("*.md"))]


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.S)


def wording(output):
    """Its lines without their figures and spacing, which vary with the release of JAX."""
    lines = re.sub(r"\d[\d.]*(e[+-]\d+)?|-{3,}", "#", output).splitlines()
    return {" ".join(line.split()) for line in lines if line.strip()}


EXAMPLES = blocks("your-stack.md")


@pytest.mark.parametrize("number", range(len(EXAMPLES)))
def test_the_examples_run(number, registries):
    if "transformers" in EXAMPLES[number]:
        pytest.importorskip("transformers.models.gpt2.modeling_flax_gpt2")
    if "import nnx" in EXAMPLES[number]:
        nnx_or_skip()
    assert "assert " in EXAMPLES[number]
    exec(EXAMPLES[number], {"__name__": __name__})


@pytest.mark.parametrize(
    "page",
    [
        "../CONTRIBUTING.md",
        "architecture.md",
        "attention.md",
        "choose-a-recipe.md",
        "distributed.md",
        "experts.md",
        "export.md",
        "flax.md",
        "head.md",
        "left-alone.md",
        "loss-moved.md",
        "monitor.md",
        "quickstart.md",
        "recurrences.md",
        "report.md",
        "run.md",
    ],
)
def test_the_pages_that_are_one_script_run(page, capsys):
    script = "\n".join(blocks(page))
    assert "assert " in script
    exec(script, {"__name__": __name__})
    printed = capsys.readouterr().out
    assert printed.count("Mean time: ") == script.count("speedometer(")
    if jax.default_backend() == "cpu":
        assert wording("".join(blocks(page, "text"))) <= wording(printed)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)$", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(link, source):
    path, _, anchor = link.partition("#")
    target = source.parent / path if path else source
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?://)([^)\s]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(link, page)] == []


def test_the_pages_that_the_source_names_exist():
    sources = [*ROOT.glob("te_plugin/**/*.py"), *ROOT.glob("benchmarks/**/*.py")]
    sources += [
        file for kind in ("h", "cc", "cu", "cuh") for file in ROOT.glob(f"csrc/**/*.{kind}")
    ]
    text = "\n".join(source.read_text() for source in sources)
    links = set(re.findall(r"docs/[\w/-]+\.md(?:#[\w-]+)?", text))
    assert links
    assert [link for link in links if not leads_somewhere(link, ROOT / "README.md")] == []


def test_ci_runs_the_readmes_test_command():
    (command,) = re.findall(r"^python3 .*pytest.*$", (ROOT / "README.md").read_text(), re.M)
    assert command in (ROOT / ".ci" / "run").read_text()
