import importlib
from pathlib import Path

import jax
import pytest

FLAX = ["llama1b", "llama8b", "qwen_packed", "gemma2", "olmoe", "dit"]
HEADLINE = [*FLAX, "lora", "speedrun", "hybrid", "deepseek", "video"]


@pytest.fixture
def jobs(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    return importlib.import_module("benchmarks.jobs")


def test_the_mean_is_over_the_eleven_jobs(jobs):
    assert jobs.IN_THE_MEAN == HEADLINE
    assert [*jobs.JOBS] == [*HEADLINE, "lora_int8"]


@pytest.mark.parametrize("name", [*HEADLINE, "lora_int8"])
def test_a_job_traces_at_its_shrunk_size_as_written_and_tuned(jobs, name):
    job = jobs.JOBS[name](True)
    state = job.params, jax.eval_shape(job.optimizer(0.0).init, job.params)
    for tuned in False, True:
        step = jax.jit(job.step, static_argnums=0)
        after, loss, norm = step.eval_shape(tuned, state, job.frozen, job.batch, 0.0)
        assert jax.tree.map(jax.typeof, after) == jax.tree.map(jax.typeof, state)
        assert (loss.shape, loss.dtype, norm.shape) == ((), "float32", ())
