import time

import jax
import jax.numpy as jnp
import pytest

from te_plugin.demo.job import Job
from te_plugin.demo.timing import sustained_ms
from te_plugin.runtime.probes import posing_as

import toy
from machines import A100, CPU, H100, like_h100

JOB = Job(toy.config("model.width=128", "model.mlp_width=128", "model.context=64"))


def test_the_timer_waits_for_the_device():
    class Pending:
        def block_until_ready(self):
            time.sleep(0.05)

    assert sustained_ms(Pending, steps=2) >= 25


@pytest.mark.parametrize(
    ("machine", "attention"),
    [(CPU, "xla"), (A100, "cudnn"), (H100, "cudnn"), (like_h100(cudnn_version=(8, 9, 0)), "xla")],
)
def test_the_baseline_takes_flash_attention_where_it_runs(machine, attention):
    with posing_as(machine):
        assert JOB.stock_model.attention == attention


def lowered_baseline():
    model = JOB.stock_model
    params = jax.eval_shape(lambda: JOB.init(model))
    return jax.jit(model.apply).lower({"params": params}, jnp.zeros((1, 64), jnp.int32)).as_text()


def test_the_baselines_projections_are_bfloat16():
    projections = [
        line
        for line in lowered_baseline().splitlines()
        if "dot_general" in line and "x128x128" not in line and "<128x128x" in line
    ]
    assert len(projections) == 7
    assert not any("f32" in line for line in projections)


@pytest.mark.gpu
def test_the_baseline_calls_cudnn():
    assert "__cudnn$fmha" in lowered_baseline()
