import importlib.metadata
import os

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

# Registers every op now: one first imported under `registries` would be lost after that test.
import te_plugin.ops.histories  # noqa: F401
from te_plugin import registry, resolver
from te_plugin.probes import posing_as

jax.config.update("jax_num_cpu_devices", 8)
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
    monkeypatch.setattr(registry, "recipes", dict(registry.recipes))
    monkeypatch.setattr(registry, "layers", dict(registry.layers))
    monkeypatch.setattr(registry, "backends", {k: list(v) for k, v in registry.backends.items()})
    monkeypatch.setattr(resolver, "_said", set())


@pytest.fixture(params=["imitated", pytest.param("cudnn", marks=pytest.mark.gpu)])
def flash(request, monkeypatch):
    """Flash attention runs: on cuDNN, or as on an H100 with XLA's attention in cuDNN's place."""
    if request.param == "cudnn":
        yield
        return
    from machines import like_h100

    real = jax.nn.dot_product_attention

    def imitation(q, k, v, *rest, implementation=None, **options):
        wide = [x.astype("float32") if implementation == "cudnn" else x for x in (q, k, v)]
        return real(*wide, *rest, **options).astype(q.dtype)

    monkeypatch.setattr(jax.nn, "dot_product_attention", imitation)
    with posing_as(like_h100(extension_problem="imitated")):
        yield
