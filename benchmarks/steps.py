"""Whole training steps: their time, and the bias of their gradients."""

import argparse
import concurrent.futures
import contextlib
import functools
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from unittest import mock

import jax
import optax
from jaxtyping import Array, PyTree

import te_plugin as te
from benchmarks.jobs import IN_THE_MEAN, JOBS
from benchmarks.jobs.job import Job
from benchmarks.kernel_times import print_kernels
from benchmarks.timing import BASELINE, CONFIGS, header, row
from te_plugin.demo.timing import interleaved_ms

# FP8 moves the loss and the gradient's norm by less than these shares. A wrong step is far off.
_TOLERANCES = 0.01, 0.1
_UNQUANTIZED = "ours_bf16"


def lowered(
    contender: str, fn: Callable[..., PyTree], *args: PyTree, donated: Sequence[int] = ()
) -> jax.stages.Lowered:
    """The baseline is `fn` tuned by hand. Ours is `fn` as written, under `te.install`."""
    tuned = contender == BASELINE
    with contextlib.nullcontext() if tuned else te.install(CONFIGS[contender]):
        return jax.jit(functools.partial(fn, tuned), donate_argnums=donated).lower(*args)


class Contest:
    """One job's steps. They are compiled from shapes, so one job holds memory at a time.

    The learning rate is an argument, and zero: the work is the same, and every contender sees the
    same parameters.
    """

    def __init__(self, job: Job, contenders: list[str], pool: concurrent.futures.Executor) -> None:
        # The baseline's experts have other values, so they cannot vouch for ours.
        self.job, self.reference = job, _UNQUANTIZED if job.has_experts else contenders[0]
        state = job.params, jax.eval_shape(job.optimizer(0.0).init, job.params)
        args = state, job.frozen, job.batch, 0.0
        self.programs = {
            name: pool.submit(lowered(name, job.step, *args, donated=[0]).compile)
            for name in dict.fromkeys([*contenders, self.reference])
        }

    @contextlib.contextmanager
    def running(self) -> Iterator[dict[str, Callable[[], list[Array]]]]:
        """Each step returns the loss and the gradient's norm."""
        state, *inputs = self.job.arrays()
        state = state, self.job.optimizer(0.0).init(state)

        def step(name: str) -> list[Array]:
            nonlocal state
            state, *seen = self.programs[name].result()(state, *inputs, 0.0)
            return seen

        try:
            yield {name: functools.partial(step, name) for name in self.programs}
        finally:
            state, inputs = None, []

    def wrong(self, seen: Mapping[str, Sequence[float]]) -> list[str]:
        """The contenders whose loss or gradient norm is not the reference's."""
        return [
            name
            for name, own in seen.items()
            if not (name == BASELINE and self.job.has_experts)
            and not all(
                abs(got - want) < share * abs(want)
                for got, want, share in zip(own, seen[self.reference], _TOLERANCES, strict=True)
            )
        ]

    def measure(self, title: str) -> tuple[dict[str, float], list[str]]:
        """Prints the job's rows. Returns the speed-ups over the first, and those that are wrong."""
        with self.running() as runs:
            # The third step has the scales of the first two.
            seen = {k: [*map(float, [run() for _ in range(3)][-1])] for k, run in runs.items()}
            times = interleaved_ms(runs, rounds=3, steps=4)
        gains = {name: next(iter(times.values())) / ms for name, ms in times.items()}
        for name, ms in times.items():
            memory: PyTree = self.programs[name].result().memory_analysis()
            gib, values = memory.temp_size_in_bytes / 2**30, (f"{x:.4f}" for x in seen[name])
            row(title, name, f"{ms:.1f}", f"{gains[name]:.2f}", f"{gib:.1f}", *values)
        return gains, self.wrong(seen)


def steps(args: argparse.Namespace) -> None:
    """Whole training steps: the loss, its gradient and the optimizer. It needs 80 GB."""
    contests, gains, faults = {}, {}, []
    with concurrent.futures.ThreadPoolExecutor() as pool:
        for title in args.jobs or IN_THE_MEAN:
            job = JOBS[title](args.shrunk)
            job = job.with_rows(args.batch) if args.batch else job
            contests[title] = Contest(job, args.contenders, pool)
    header("Job", "Contender", "ms", "Speed-up", "Temporary GiB", "Loss", "Gradient norm")
    for title, contest in contests.items():
        try:
            gains[title], wrong = contest.measure(title)
        except jax.errors.JaxRuntimeError as error:
            faults.append(f"{title} failed: {error}")
            continue
        faults += [f"{title}: {name} differs from {contest.reference}." for name in wrong]
    counted = [gains[title] for title in gains if title in IN_THE_MEAN]
    for name in args.contenders[1:] if counted else ():
        mean = statistics.geometric_mean(each[name] for each in counted)
        label = f"Geometric mean of {len(counted)} of the {len(IN_THE_MEAN)} jobs"
        row(label, name, "", f"{mean:.2f}", "", "", "")
    # Last, so that nothing is timed once the profiler has attached to the device.
    for title in gains if args.kernels else ():
        with contests[title].running() as runs:
            for name in args.contenders:
                program = contests[title].programs[name].result()
                print_kernels(f"{title}, {name}", runs[name], program)
    if faults:
        raise SystemExit("\n".join(faults))


@jax.jit
def _fit(actual: PyTree[Array], desired: PyTree[Array]) -> tuple[Array, Array, Array]:
    slope = optax.tree.vdot(actual, desired) / optax.tree.vdot(desired, desired)
    rest, norm = optax.tree.add_scale(actual, -slope, desired), optax.tree.norm(desired)
    return slope, optax.tree.norm(rest) / norm, optax.tree.norm(actual) / norm


def gradient_bias(args: argparse.Namespace) -> None:
    """Whether a gradient is smaller than BF16's, or only noisier.

    The slope is that of the gradient on BF16's. The noise is what the slope leaves unexplained, as
    a share of BF16's norm. All tokens share the rounding of the weights, so the slope varies with
    the draw of those. Only a GPU shows what fast accumulation does.
    """
    job, fits = JOBS[args.job](args.shrunk), {name: list[PyTree]() for name in args.contenders}
    limits = dict.fromkeys(("dgrad", "wgrad") if args.long_fast_sums else (), math.inf)
    with mock.patch.dict(te.recipe._LONGEST_FAST_SUM, limits):
        programs = {
            name: lowered(name, job.gradient, job.params, job.frozen, job.batch).compile()
            for name in (_UNQUANTIZED, *fits)
        }
    for seed in range(args.draws):
        arrays = job.arrays(seed)
        desired = programs[_UNQUANTIZED](*arrays)[1]
        for name, found in fits.items():
            # Delayed scaling takes its scales from the first step.
            jax.block_until_ready(programs[name](*arrays))
            found.append([*map(float, _fit(programs[name](*arrays)[1], desired))])
    header(args.job, "Slope", "Its range", "Noise", "Norm")
    for name, found in fits.items():
        slopes, *others = zip(*found, strict=True)
        slope, noise, norm = (f"{statistics.fmean(each):.3f}" for each in (slopes, *others))
        row(name, slope, f"{min(slopes):.3f} to {max(slopes):.3f}", noise, norm)
