import collections
import contextlib
import gc
import importlib.metadata
import os
from unittest import mock

# Several test workers share one GPU, and on a CPU the tests spend their time compiling.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# XLA stops at a flag that it does not know.
if importlib.metadata.version("jaxlib").startswith("0.10."):
    os.environ.setdefault(
        "XLA_FLAGS",
        "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1",
    )

import jax
import pytest

import te_plugin as te
from te_plugin.ops.matmul.op import MATMUL
from te_plugin.runtime import registry, resolver

# Tracing makes millions of short-lived objects, and collecting them often is wasted time.
gc.set_threshold(100_000)
jax.config.update("jax_num_cpu_devices", 8)
if jax.default_backend() == "cpu":
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = collections.Counter()
    for item in items:
        marks = {mark.name for mark in item.iter_markers()}
        if "sampled" in marks and not marks & {"gpu", "slow"}:
            if seen[item.function] % 3:
                item.add_marker("slow")
            seen[item.function] += 1


def pytest_runtest_setup(item):
    fp8 = registry.Call(casts=te.recipe.Float8CurrentScaling().casts)
    if item.get_closest_marker("gpu") and (refusal := MATMUL.choose("auto", fp8).refusal):
        pytest.skip(refusal)


@pytest.fixture(params=["reference", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    return request.param


@pytest.fixture
def registries(monkeypatch):
    """Lets a test register things, and see warnings that were given before."""
    monkeypatch.setattr(registry, "layers", dict(registry.layers))
    monkeypatch.setattr(registry, "implementations", dict(registry.implementations))
    monkeypatch.setattr(resolver, "_said", set())
    with mock.patch.dict(te.recipe.RECIPES):
        yield


@pytest.fixture
def keeps_compiled(registries, monkeypatch):
    """`te.install` clears JAX's caches, which a test that makes its functions anew can skip."""
    monkeypatch.setattr(jax, "clear_caches", lambda: None)


@pytest.fixture(params=["previewed", pytest.param("native", marks=pytest.mark.gpu)])
def flash(request):
    """Flash attention runs: on the GPU, or in a preview of an H100."""
    with te.preview("h100") if request.param == "previewed" else contextlib.nullcontext():
        yield
