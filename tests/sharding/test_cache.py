"""The compilation cache's key covers the bodies that a partitioning callback hides."""

import dataclasses
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import te_plugin as te
from te_plugin.runtime.probes import posing_as
from te_plugin.sharding import lowering
from te_plugin.sharding.fingerprints import fingerprint

from eight_devices import needs_eight
from helpers import CURRENT
from machines import H100

pytestmark = needs_eight


def step_and_shapes(activation=jax.nn.relu, epsilon=1e-6, config=CURRENT):
    def loss(params, x):
        h = x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon) * params["norm"]
        return jnp.square(activation(h @ params["up"]) @ params["down"]).mean()

    rows = jax.NamedSharding(jax.make_mesh((2,), ("fsdp",), (AxisType.Auto,)), jax.P("fsdp"))
    sizes = {"norm": (64,), "up": (64, 128), "down": (128, 64)}
    params = {k: jax.ShapeDtypeStruct(v, jnp.bfloat16, sharding=rows) for k, v in sizes.items()}
    return jax.jit(jax.grad(te.swap_function(loss, config))), params, params["down"]


def lowered(**changes):
    step, *shapes = step_and_shapes(**changes)
    return step.lower(*shapes)


def key(machine=H100, **changes):
    """The module without the callbacks' addresses, as the cache reads it."""
    with posing_as(machine):
        text = lowered(**changes).as_text()
    assert "CustomSPMDPartitioning" in text
    return re.sub(r'backend_config = "\d+"', "", text)


@pytest.mark.parametrize(
    "change",
    [
        {"activation": jax.nn.silu},
        {"epsilon": 1e-5},
        {"config": {"recipe": CURRENT, "backend": "reference"}},
        {"config": te.recipe.Float8CurrentScaling(accumulation="fast")},
        {"machine": dataclasses.replace(H100, cublaslt_version=(13, 9, 9))},
    ],
    ids=["activation", "epsilon", "back end", "recipe's option", "library"],
)
def test_programs_that_differ_have_different_keys(change):
    assert key(**change) != key() == key()


def test_an_edit_of_te_plugin_changes_the_key(monkeypatch):
    before = key()
    monkeypatch.setattr(lowering, "code_version", lambda: "edited")
    assert key(activation=lambda x: jax.nn.relu(x)) != before


def test_every_hidden_body_has_a_label_and_the_compiled_program_has_none():
    program = lowered()
    calls = [line for line in program.as_text().splitlines() if "CustomSPMDPartitioning" in line]
    assert calls and all("te_body" in line for line in calls)
    assert "te_body" not in program.compile().as_text()


def test_a_fingerprint_covers_constants_and_not_addresses():
    def of(table):
        return fingerprint((jax.make_jaxpr(lambda x: jax.nn.relu(x * table))(1.0), object()))

    long = np.zeros(5000, np.float32)
    assert of(long) == of(long.copy()) != of(np.where(np.arange(5000) == 2500, 1, long))


SOURCE = """
import hashlib, jax, test_cache
jax.config.update("jax_compilation_cache_dir", "cache")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
test_cache.lowered().compile()
print(hashlib.sha256(test_cache.key().encode()).hexdigest())
"""


@pytest.mark.slow
def test_another_process_hits_the_cache(tmp_path):
    def run(seed):
        here = Path(__file__).parent
        env = {"PYTHONHASHSEED": seed, "PYTHONPATH": f"{here}{os.pathsep}{here.parent}"}
        done = subprocess.run(
            [sys.executable, "-c", SOURCE],
            env=os.environ | env | {"JAX_NUM_CPU_DEVICES": "2"},
            cwd=tmp_path,
            capture_output=True,
            check=True,
        )
        return done.stdout, sorted(path.name for path in (tmp_path / "cache").glob("jit_loss*"))

    first = run("1")
    assert first[1] and run("2") == first
