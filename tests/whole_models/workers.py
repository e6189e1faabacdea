"""Runs the models in several processes. One that has failed may be unusable, and is replaced."""

import dataclasses
import gc
import multiprocessing
import queue
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed


@dataclasses.dataclass(frozen=True)
class Outcome:
    """`used` has, for each measure, the largest share of its limit that any array took up.

    `closest` is the array that came closest to a limit.
    """

    problems: list[str]
    used: dict[str, float] = dataclasses.field(default_factory=dict)
    closest: str = ""
    taken: tuple[str, ...] = ()
    quantized_share: float = 0.0
    seconds: float = 0.0


def _compare(spec):
    # Only the workers import JAX, so that this process takes none of the GPU.
    import jax

    from whole_models.comparison import compare

    gc.set_threshold(100_000)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    # Each compiled program holds memory maps, of which a process has only so many.
    jax.clear_caches()
    return compare(spec)


def _worker():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def outcomes(specs, workers):
    """Each spec with its outcome, as they end."""
    idle = queue.SimpleQueue()
    for _ in range(workers):
        idle.put(_worker())

    def run(spec):
        worker = idle.get()
        try:
            return spec, worker.submit(_compare, spec).result()
        except Exception as error:
            worker.shutdown()
            worker = _worker()
            return spec, Outcome([str(error.__cause__ or repr(error))[-2000:]])
        finally:
            idle.put(worker)

    with ThreadPoolExecutor(workers) as threads:
        yield from (done.result() for done in as_completed([threads.submit(run, s) for s in specs]))
    while not idle.empty():
        idle.get().shutdown()
