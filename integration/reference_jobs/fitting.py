"""What the two jobs share: training a classifier on a mesh, and its accuracy on held-out data."""

import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import hydra
import jax
import numpy as np
import optax
from flax import linen as nn
from omegaconf import DictConfig

import te_plugin as te
from te_plugin.demo import cluster, log
from te_plugin.demo.layout import BATCH_AXES, Layout
from te_plugin.errors import UsageError

from . import cache

_TEST_BATCH = 512


class Examples(NamedTuple):
    inputs: np.ndarray
    labels: np.ndarray


class Task(NamedTuple):
    """`load` gives the training and the test examples, and `model` takes the number of classes.

    `kernel_axes` has the mesh axes that split the kernels of the layers that it names.
    """

    load: Callable[[Path], tuple[Examples, Examples]]
    model: Callable[[int], nn.Module]
    kernel_axes: Mapping[str, tuple[str | None, ...]] = {}


class Score(NamedTuple):
    """Percentages. `chance` is what always naming the commonest class gets."""

    accuracy: float
    chance: float


def _rows(layout: Layout, array: np.ndarray, chosen: np.ndarray) -> jax.Array:
    return layout.batch((len(chosen), *array.shape[1:]), lambda rows: array[chosen[rows]])


def _initial(model: nn.Module, task: Task, inputs: np.ndarray, layout: Layout, seed: int) -> Any:
    def sharding(path: Any, _: Any) -> Any:
        *_, layer, leaf = (key.key for key in path)
        return layout.sharding(*task.kernel_axes.get(layer, ()) if leaf == "kernel" else ())

    def init() -> Any:
        return model.init(jax.random.key(seed), inputs[:1])

    return jax.jit(init, out_shardings=jax.tree.map_with_path(sharding, jax.eval_shape(init)))()


def _train(
    model: nn.Module, params: Any, examples: Examples, layout: Layout, train: DictConfig
) -> Any:
    rate = optax.warmup_cosine_decay_schedule(
        0, train.learning_rate, train.steps // 10, train.steps
    )
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate))

    @jax.jit
    def step(state: Any, inputs: jax.Array, labels: jax.Array) -> Any:
        def loss(params: Any) -> jax.Array:
            logits = model.apply(params, inputs)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        params, moments = state
        updates, moments = optimizer.update(jax.grad(loss)(params), moments, params)
        return optax.apply_updates(params, updates), moments

    def batch(number: int) -> list[jax.Array]:
        random = np.random.default_rng([train.seed, number])
        chosen = random.integers(len(examples.labels), size=train.batch_size)
        return [_rows(layout, array, chosen) for array in examples]

    state = params, optimizer.init(params)
    scales = te.init_scales(step, state, *batch(0))
    # Inputs that are placed as the outputs will be save compiling the step twice.
    state, scales = jax.device_put(
        (state, scales), jax.tree.map(lambda x: x.sharding, (state, scales))
    )
    shardings = jax.tree.map(lambda x: x.sharding, (state, scales))
    scaled_step = jax.jit(te.with_scales(step), donate_argnums=(0, 1), out_shardings=shardings)
    for number in range(train.steps):
        state, scales = jax.block_until_ready(scaled_step(scales, state, *batch(number)))
    return state[0]


def _accuracy(model: nn.Module, params: Any, examples: Examples, layout: Layout) -> float:
    predict = jax.jit(lambda *args: model.apply(*args).argmax(-1), out_shardings=layout.sharding())
    count, size = len(examples.labels), _TEST_BATCH + -_TEST_BATCH % layout.size(*BATCH_AXES)
    batches = np.resize(np.arange(count), (-(-count // size), size))
    predicted = [np.asarray(predict(params, _rows(layout, examples.inputs, b))) for b in batches]
    return 100 * float(np.mean(np.concatenate(predicted)[:count] == examples.labels))


def fit(task: Task, cfg: DictConfig) -> Score:
    cluster.join(cfg)
    with cluster.together():
        for key in ("steps", "batch_size"):
            if type(cfg.train[key]) is not int or cfg.train[key] < 1:
                raise UsageError(f"train.{key} is {cfg.train[key]!r}. Give a whole number above 0.")
        layout = Layout.of(cfg.mesh)
        layout.require_split("train.batch_size", cfg.train.batch_size, *BATCH_AXES)
        training, test = task.load(cache.find(str(cfg.data.cache), str(cfg.data.name)))
        model = te.swap(task.model(int(training.labels.max()) + 1), cfg.te)
    with layout.in_force():
        params = _initial(model, task, training.inputs, layout, cfg.train.seed)
        params = _train(model, params, training, layout, cfg.train)
        accuracy = _accuracy(model, params, test, layout)
    score = Score(accuracy, 100 * np.bincount(test.labels).max() / len(test.labels))
    log.say(
        f"{cfg.te.recipe}: accuracy {score.accuracy:.2f}% on {len(test.labels):,} held-out "
        f"examples, where chance is {score.chance:.2f}%"
    )
    return score


def main(task: Task, config_name: str) -> None:
    @hydra.main(str(Path(__file__).with_name("conf")), config_name, version_base="1.3")
    def run(cfg: DictConfig) -> None:
        try:
            with cluster.leaving_on_failure():
                fit(task, cfg)
        except UsageError as error:
            print(f"error: {error}", file=sys.stderr)
            raise SystemExit(2) from None

    run()
