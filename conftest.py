import os

# Several test workers share one GPU, and on a CPU the tests spend their time compiling.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import pytest

import te_plugin as te
from te_plugin import resolver

jax.config.update("jax_num_cpu_devices", 4)
if jax.default_backend() == "cpu":
    jax.config.update("jax_disable_most_optimizations", True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (refusal := resolver.resolve("gemm", "auto").refusal):
        pytest.skip(refusal)


@pytest.fixture(params=["reference", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    return request.param


@pytest.fixture
def registries(monkeypatch):
    """Lets a test register things, and see warnings that were given before."""
    from te_plugin import registry

    assert te.ops
    monkeypatch.setattr(registry, "recipes", dict(registry.recipes))
    monkeypatch.setattr(registry, "layers", dict(registry.layers))
    monkeypatch.setattr(registry, "backends", {k: list(v) for k, v in registry.backends.items()})
    monkeypatch.setattr(resolver, "_said", set())
