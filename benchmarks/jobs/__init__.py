"""The jobs whose whole steps are timed. Each is made by `JOBS[name](shrunk)`."""

import functools
from collections.abc import Callable

from benchmarks.jobs import flax_models, plain_models
from benchmarks.jobs.job import Job

JOBS: dict[str, Callable[[bool], Job]] = {
    **{name: functools.partial(flax_models.job_of, s) for name, s in flax_models.SIZES.items()},
    "lora": plain_models.lora,
    "speedrun": plain_models.speedrun,
    "hybrid": plain_models.hybrid,
    "deepseek": plain_models.deepseek,
    "video": plain_models.video,
    "lora_int8": functools.partial(plain_models.lora, int8=True),
}
# `lora` would count twice.
IN_THE_MEAN = [name for name in JOBS if name != "lora_int8"]
