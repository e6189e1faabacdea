import contextlib
import functools
import os
import socket
import subprocess
import sys

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

from te_plugin.cli.main import main
from te_plugin.demo import trainer

import toy


@pytest.fixture(scope="session")
def cache_folder(tmp_path_factory):
    """Most of a toy run is compiling, so tests, their workers and their processes share that."""
    base = tmp_path_factory.getbasetemp()
    return (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "compiled"


@contextlib.contextmanager
def _caching(folder):
    options = {
        "jax_compilation_cache_dir": str(folder),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    before = {name: getattr(jax.config, name) for name in options}
    with pytest.MonkeyPatch.context() as patch:
        # As the root conftest.py sets this process up, so that the programs are the same.
        patch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
        patch.setenv("JAX_NUM_CPU_DEVICES", str(jax.config.jax_num_cpu_devices))
        for name, value in options.items():
            patch.setenv(name.upper(), str(value))
            jax.config.update(name, value)
        compilation_cache.reset_cache()
        try:
            yield
        finally:
            for name, value in before.items():
                jax.config.update(name, value)
            compilation_cache.reset_cache()


@pytest.fixture
def cached(cache_folder):
    with _caching(cache_folder):
        yield


@pytest.fixture
def train(cached):
    """Trains the toy in this process."""
    return lambda folder, *overrides: trainer.train(toy.config(*overrides), folder)


@pytest.fixture(scope="session")
def unbroken(cache_folder, tmp_path_factory):
    """The folder of a whole toy run, whose checkpoints are of steps 30 and 40. Do not change it."""

    @functools.cache
    def run(recipe):
        folder = tmp_path_factory.mktemp(recipe)
        with _caching(cache_folder):
            trainer.train(toy.config(f"te.recipe={recipe}", "train.checkpoint_every=30"), folder)
        return folder

    return run


@pytest.fixture
def cli(cached, tmp_path, monkeypatch, capsys):
    """Runs `te-plugin` in this process, in an empty folder, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", sys.argv)
    # Hydra's logging set-up would close pytest's streams, and outlast the test.
    monkeypatch.setattr("logging.config.DictConfigurator.configure", lambda _: None)

    def run(*arguments, status=0):
        capsys.readouterr()
        try:
            main(list(map(str, arguments)))
            code = 0
        except SystemExit as stop:
            code = stop.code
        printed = capsys.readouterr()
        assert code == status, printed.out + printed.err
        return printed

    return run


@pytest.fixture
def spawn(cached, tmp_path):
    """Starts Python in an empty folder, outside the checkout. Nothing outlives the test."""
    started = []

    def start(*arguments, interpreter=sys.executable, **variables):
        command, env = [str(interpreter), *map(str, arguments)], {**os.environ, **variables}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(command, cwd=tmp_path, env=env, **pipes))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def python(spawn):
    """The same, and waits for it."""

    def run(*arguments, **options):
        status = options.pop("status", 0)
        return toy.finish(spawn(*arguments, **options), status)

    return run


@pytest.fixture
def pair(spawn):
    """Runs two processes of one job on loopback, with a device each, and waits for both."""

    def run(*arguments, status=0, second=(), slurm=False, environments=({}, {})):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        address, processes = f"127.0.0.1:{port}", []
        for number, extra in enumerate([(), second]):
            env = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1", **environments[number]}
            keys = {"coordinator": address, "processes": 2, "process_id": number}
            if slurm:
                keys = {}
                env |= toy.srun(number) | {"JAX_COORDINATOR_PORT": str(port)}
                env |= {"JAX_COORDINATOR_BIND_ADDRESS": address}
            joining = [f"distributed.{key}={value}" for key, value in keys.items()]
            processes.append(spawn(*arguments, *joining, *extra, **env))
        return [toy.finish(process, status) for process in processes]

    return run
