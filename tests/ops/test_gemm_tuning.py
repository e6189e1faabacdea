"""Choosing cuBLASLt's algorithms by timing. Without a GPU, a simulated card is timed."""

import dataclasses
import functools
import math
import os
import re
import socket
import subprocess
import sys
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import te_plugin as te
from te_plugin.errors import FallbackWarning
from te_plugin.ops.matmul import choices, race, tuning
from te_plugin.ops.matmul.op import MATMUL, MATMUL_ONTO
from te_plugin.runtime.probes import posing_as

from helpers import BLOCKED, CURRENT, assert_close, assert_identical, normal, on, pulled_back
from machines import B200, H100, like_h100

LARGE = jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16)
PROBLEM = tuning.Problem(
    *(4096, 4096, 4096, "float8_e4m3fn", "float8_e4m3fn", "bfloat16", "tensor", "tensor"),
    *(False, "none", False, 2**25),
)


class Card:
    """`times` has each algorithm's milliseconds, and `slowdown` their factor after so much load."""

    def __init__(self, times, digests=(), slowdown=lambda _: 1):
        self.times, self.digests, self.slowdown = times, dict(digests), slowdown
        self.spent, self.problems = 0.0, []

    def trial(self, **problem):
        self.problems.append(tuning.Problem(**problem))
        return self

    def others(self):
        return [name for name in self.times if name]

    def digest(self, algorithm):
        self.spent += self.times[algorithm]
        return self.digests.get(algorithm, 7)

    def time(self, bursts):
        times = []
        for algorithm, count in bursts:
            ms = self.times[algorithm] * self.slowdown(self.spent)
            self.spent += count * ms
            times.append(math.inf if self.digests.get(algorithm, 7) is None else ms)
        return times


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path, registries):
    monkeypatch.setenv(choices.VARIABLE, str(tmp_path / "cache"))
    restart()
    yield tmp_path / "cache"
    restart()


def restart():
    """Forgets what a new process would not know."""
    tuning._settled.cache_clear()
    jax.clear_caches()


@pytest.fixture
def install(monkeypatch):
    def install(card, platform="GPU, release 1"):
        monkeypatch.setattr(tuning, "local_gpu", lambda: tuning.Gpu(platform, card.trial))
        restart()
        return card

    return install


def project(w, x, recipe=CURRENT):
    return te.ops.dense(x, w, recipe=recipe)


def algorithms(fn=project, *args, machine=H100):
    """Those of the GEMMs in the program that XLA would be given."""
    with posing_as(machine):
        lowered = jax.jit(fn).trace(*args or (LARGE, LARGE)).lower(lowering_platforms=("cuda",))
    return re.findall(r'@te_gemm\(.*algorithm = "(.*?)"', lowered.as_text())


def training(w, x, recipe=CURRENT):
    y, pull_back = jax.vjp(functools.partial(project, recipe=recipe), w, x)
    return y, pull_back(y)


@pytest.mark.parametrize(
    ("times", "digests", "winner"),
    [
        ({"a": 0.97, "b": 0.9, "c": 1.2, "d": 0.95}, {}, "b"),
        ({"a": 0.97, "wrong": 0.5}, {"wrong": 8}, "a"),
        ({"a": 0.97, "refused": 0.5}, {"refused": None}, "a"),
        ({"wrong": 0.5}, {"wrong": 8}, ""),
        ({"barely": 0.995}, {}, ""),
        ({}, {}, ""),
    ],
)
def test_the_winner_has_the_first_choices_bits_and_a_margin(times, digests, winner):
    assert race.fastest(Card({"": 1.0, **times}, digests)) == winner


@pytest.mark.parametrize(
    "slowdown",
    [
        lambda ms: 1 + ms / 1000,
        lambda ms: 1 - ms / 1000,
        lambda ms: 1.15 if ms > 50 else 1,
        lambda ms: 1.15 if ms // 60 % 2 else 1,
    ],
)
def test_a_changing_clock_decides_nothing(slowdown):
    equals = {"": 1.0} | {f"other {i}": 1.0 for i in range(30)}
    assert race.fastest(Card(equals, slowdown=slowdown)) == ""
    assert race.fastest(Card(equals | {"last": 0.97}, slowdown=slowdown)) == "last"


@pytest.mark.parametrize("ms", [0.03, 0.5, 3, 7.9, 9, 80])
def test_a_race_is_short_however_long_the_gemm(ms):
    card = Card({"": ms} | {f"other {i}": 0.98 * ms for i in range(46)})
    race.fastest(card)
    assert card.spent < 350


def test_each_gemm_of_a_layer_is_timed_once_and_then_read_from_disk(install):
    card = install(Card({"": 1.0, "quick": 0.9}))
    w = jax.ShapeDtypeStruct((4096, 2048), jnp.bfloat16)
    assert algorithms(training, w, LARGE) == ["quick"] * 3
    assert sorted((p.m, p.n, p.k) for p in card.problems) == [
        (4096, 2048, 4096),
        (4096, 2048, 4096),
        (4096, 4096, 2048),
    ]
    assert not all(p.fast_accumulation for p in card.problems)

    card = install(Card({"": 1.0, "other": 0.9}))
    assert (algorithms(training, w, LARGE), card.problems) == (["quick"] * 3, [])
    install(card, "GPU, release 2")
    assert algorithms(training, w, LARGE) == ["other"] * 3


def test_a_win_of_the_first_choice_is_kept_too(install):
    for trials in (1, 0):
        card = install(Card({"": 1.0, "slow": 1.1}))
        assert (algorithms(), len(card.problems)) == ([""], trials)


def test_the_fused_losses_gemms_are_timed(install):
    def loss(w, x, labels):
        return te.ops.linear_cross_entropy(x, w, labels, recipe=CURRENT).mean()

    card = install(Card({"": 1.0, "quick": 0.9}))
    w, labels = jax.ShapeDtypeStruct((4096, 32768), jnp.bfloat16), np.zeros(4096, np.int32)
    assert set(algorithms(jax.grad(loss, (0, 1)), w, LARGE, labels)) == {"quick"}
    assert {(p.out, p.addend) for p in card.problems} >= {
        ("bfloat16", "none"),
        ("float32", "in_place"),
    }


def test_under_vmap_and_shard_map_one_devices_gemm_is_timed(install):
    card = install(Card({"": 1.0, "quick": 0.9}))
    x = jax.ShapeDtypeStruct((2, 4096, 4096), jnp.bfloat16)
    assert algorithms(jax.vmap(project), x, x) == ["quick"]
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    split = jax.shard_map(
        project, mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P("data")
    )
    assert algorithms(split, LARGE, LARGE) == ["quick"]
    assert [p.m for p in card.problems] == [4096, 2048]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="it needs several devices")
def test_the_shard_that_xla_chooses_is_timed_and_not_the_whole(install):
    card = install(Card({"": 1.0, "quick": 0.9}))
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    split = jax.jit(project, in_shardings=(None, jax.NamedSharding(mesh, jax.P("data"))))
    # A CPU gets as far as looking for the kernels.
    with posing_as(H100), pytest.raises(jax.errors.JaxRuntimeError, match="te_"):
        split.lower(LARGE, LARGE).compile()
    assert [p.m for p in card.problems] == [2048]


def test_tracing_and_previews_time_nothing(install):
    card = install(Card({"": 1.0, "quick": 0.9}))
    swapped = te.swap_function(lambda w, x: x @ w, CURRENT)
    with posing_as(H100):
        assert te.explain(swapped, LARGE, LARGE).layers[0].backend == "cuda"
        jax.eval_shape(training, LARGE, LARGE)
    with te.preview("h100"):
        jax.jit(training).lower(LARGE, LARGE)
    assert card.problems == []


@pytest.mark.parametrize(
    ("machine", "size", "recipe"),
    [
        (H100, 2048, CURRENT),
        (like_h100(xla_flags="--xla_gpu_deterministic_ops"), 4096, CURRENT),
        (like_h100(xla_flags="--xla_gpu_exclude_nondeterministic_ops=true"), 4096, CURRENT),
        (like_h100(xla_flags="--xla_gpu_autotune_level=0"), 4096, CURRENT),
        (H100, 4096, BLOCKED[2]),
        (B200, 4096, BLOCKED[2]),
        (B200, 4096, BLOCKED[3]),
    ],
)
def test_what_is_never_timed(install, cache, machine, size, recipe):
    card, x = install(Card({"": 1.0, "quick": 0.9})), jnp.zeros((size, size), jnp.bfloat16)
    assert algorithms(functools.partial(project, recipe=recipe), x, x, machine=machine) == [""]
    assert (card.problems, cache.exists()) == ([], False)


@pytest.mark.parametrize(
    ("flag", "algorithm"), [("autotune_level=0", "quick"), ("deterministic_ops=true", "")]
)
def test_a_filled_cache_is_read_unless_determinism_is_asked_for(install, flag, algorithm):
    install(Card({"": 1.0, "quick": 0.9}))
    algorithms()
    restart()
    assert algorithms(machine=like_h100(xla_flags=f"--xla_gpu_{flag}")) == [algorithm]


def test_with_no_memory_it_warns_and_a_later_run_tries_again(install):
    class Full(Card):
        def trial(self, **_):
            raise RuntimeError("out of memory")

    install(Full({}))
    with pytest.warns(FallbackWarning, match="could not be timed.*MEM_FRACTION") as said:
        assert algorithms(training) == [""] * 3
    assert len(said) == 1
    install(Card({"": 1.0, "quick": 0.9}))
    assert algorithms() == ["quick"]


@pytest.mark.parametrize(
    "damage",
    [lambda x: x[:20], lambda x: x.replace(b"quick", b"quack"), lambda _: b"[]", lambda _: b"\xff"],
)
def test_a_damaged_cache_warns_once_and_is_mended(install, cache, damage):
    install(Card({"": 1.0, "quick": 0.9}))
    algorithms(training)
    for path in cache.rglob("*.json"):
        path.write_bytes(damage(path.read_bytes()))
    for expected in (1, 0):
        card = install(Card({"": 1.0, "other": 0.9}))
        with warnings.catch_warnings(record=True, action="always") as said:
            assert algorithms(training) == ["other"] * 3
        assert (len(said), bool(card.problems)) == (expected, bool(expected))


@pytest.mark.parametrize("obstacle", [Path.touch, lambda path: path.symlink_to("missing/folder")])
def test_an_unwritable_cache_warns_once(install, cache, obstacle):
    obstacle(cache)
    install(Card({"": 1.0, "quick": 0.9}))
    with pytest.warns(FallbackWarning, match=choices.VARIABLE) as said:
        assert algorithms(training) == ["quick"] * 3
    assert len(said) == 1


MEMBER = """
import sys
import jax
from te_plugin.ops.matmul import choices, race, tuning
from te_plugin.runtime import private

address, rank = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
meet = lambda name: private.job_store().wait_at_barrier(name, 60_000)
problem = lambda m: tuning.Problem(m, *[0] * 11)
settle = lambda m: print(tuning._lowered(tuning.Pending(problem(m), True)))

def fastest(m):
    if m == 1:
        meet("both are timing")
    return f"timed by {rank}"

race.fastest = fastest
tuning.local_gpu = lambda: tuning.Gpu("GPU", lambda m, **_: m)
choices.save("GPU", problem(2).key, f"kept by {rank}")
settle(1)
settle(2)
if rank == 1:
    settle(3)
meet("one has compiled alone")
if rank == 0:
    settle(3)
print(*(choices.load("GPU", problem(m).key) for m in (1, 2, 3)), sep="\\n")
"""


def test_the_processes_of_a_job_choose_alike_and_none_waits_for_another(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    members = [
        subprocess.Popen(
            [sys.executable, "-c", MEMBER, address, rank],
            env=os.environ | {"JAX_PLATFORMS": "cpu", choices.VARIABLE: str(tmp_path / rank)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        first, second = (member.communicate(timeout=120)[0].splitlines() for member in members)
    finally:
        for member in members:
            member.kill()
    assert first == second
    assert re.fullmatch("timed by .,kept by .,timed by 1", ",".join(first[:3]))
    assert first[3:] == first[:3]


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", [CURRENT, *BLOCKED[:2]])
def test_timing_changes_no_bit_of_a_layer_or_its_gradients(cache, recipe):
    w, x = normal(0, 2304, 4096, dtype=jnp.bfloat16), normal(1, 4100, 2304, dtype=jnp.bfloat16)

    def run(flags):
        with posing_as(dataclasses.replace(te.capabilities(), xla_flags=flags)):
            return jax.jit(pulled_back(functools.partial(project, recipe=recipe)))(w, x)

    untimed = run("--xla_gpu_deterministic_ops")
    assert not cache.exists()
    assert_identical(run(""), untimed)
    assert len([*cache.rglob("*.json")]) == 3


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("op", "dtype", "fast"),
    [(MATMUL, jnp.bfloat16, True), (MATMUL, jnp.float16, False), (MATMUL_ONTO, jnp.float32, False)],
)
def test_what_passes_a_trial_gives_the_same_bits_on_other_data(monkeypatch, capfd, op, dtype, fast):
    lhs, rhs = (te.ops.quantize(normal(0, rows, 2064) ** 3, CURRENT) for rows in (4099, 2320))
    bias = None if op is MATMUL_ONTO else normal(2, 2320, dtype=dtype)
    operands, asked = (lhs, rhs, bias, normal(3, 4099, 2320, dtype=dtype)), []

    def run(algorithm, backend="cuda"):
        monkeypatch.setattr(tuning, "algorithm", lambda p, _: asked.append(p) or algorithm)
        multiply = functools.partial(op.alone(on(backend)), out_dtype=dtype, fast_accumulation=fast)
        return jax.jit(multiply)(*operands)

    first = run("")
    assert_close(first, run("", "reference"), 2e-2)
    trial = tuning.local_gpu().trial(**asked[0]._asdict())
    exact = [name for name in trial.others() if trial.digest(name) == trial.digest("")]
    assert exact
    for name in exact[::3]:
        assert_identical(run(name), first)
    assert "does not hold" not in capfd.readouterr().err


@pytest.mark.gpu
def test_a_digest_repeats_and_tells_two_ways_of_adding_apart():
    split, again, fast = (
        tuning.local_gpu().trial(**PROBLEM._replace(fast_accumulation=fast)._asdict()).digest("")
        for fast in (False, False, True)
    )
    assert split == again != fast


@pytest.mark.gpu
def test_a_choice_for_another_platform_or_a_malformed_one_never_runs():
    gpu = tuning.local_gpu()
    trial = gpu.trial(**PROBLEM._asdict())
    name = trial.others()[0]
    assert trial.digest(name) is not None
    foreign, unknown = name.replace("cuBLASLt ", "cuBLASLt 9"), name.replace("tile=", "tile=9999")
    for bad in (foreign, unknown, name[:-3], f"{gpu.platform}: "):
        assert trial.digest(bad) is None


@pytest.mark.gpu
def test_a_program_from_another_platform_says_so_and_runs_the_first_choice(monkeypatch, capfd):
    x = normal(0, 256, 256, dtype=jnp.bfloat16)
    expected = jax.jit(project)(x, x)
    monkeypatch.setattr(tuning, "algorithm", lambda *_: "Another GPU: id=66")
    restart()
    assert_identical(jax.jit(project)(x, x), expected)
    assert "'Another GPU: id=66' does not hold on" in capfd.readouterr().err


@pytest.mark.gpu
def test_a_trial_too_large_for_the_gpu_leaves_it_usable():
    with pytest.warns(FallbackWarning, match="out of memory"):
        assert tuning._lowered(tuning.Pending(PROBLEM._replace(m=2**28), True)) == ""
    assert tuning.local_gpu().trial(**PROBLEM._asdict()).digest("") is not None
