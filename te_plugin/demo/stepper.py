"""The compiled training step. FP8 takes the job's swap, `init_scales` and `with_scales`."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Sharding
from jaxtyping import Array, PyTree
from omegaconf import DictConfig

import te_plugin as te
from te_plugin.demo import memory
from te_plugin.demo.job import Job
from te_plugin.demo.layout import BATCH_AXES, Layout
from te_plugin.demo.loss import Batch
from te_plugin.report.monitor import Findings, Monitor
from te_plugin.step.scales import Scales

# "params", "optimizer" and "scales", as plain dicts: checkpoints outlive optax's classes.
State = dict[str, PyTree[Array]]


def schedule(train: DictConfig) -> optax.Schedule:
    """The learning rate, by the number of steps taken."""
    peak, warmup = train.learning_rate, int(train.warmup_share * train.steps)
    if train.schedule == "cosine":
        return optax.warmup_cosine_decay_schedule(peak / 10, peak, warmup, train.steps, peak / 10)
    # Warm-up, stable, decay. Ending at 0 takes the last batches' noise out of the final loss.
    stable_until = max(warmup, 4 * train.steps // 5)
    rise = optax.linear_schedule(peak / 10 if warmup else peak, peak, warmup)
    fall = optax.linear_schedule(peak, 0, train.steps - stable_until)
    return optax.join_schedules([rise, fall], [stable_until])


def _optimizer(train: DictConfig) -> optax.GradientTransformation:
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule(train), b2=0.95))


def _check_split(job: Job, layout: Layout) -> None:
    size, batch_size = job.cfg.model, job.cfg.train.batch_size
    layout.require_split("train.batch_size", batch_size, *BATCH_AXES)
    layout.require_split("model.width", size.width, "fsdp")
    layout.require_split("model.heads", size.heads, "tp")
    layout.require_split("model.kv_heads", job.kv_heads, "tp")
    layout.require_split("model.mlp_width", size.mlp_width, "tp")


def _placed(
    tree: PyTree[Array | jax.ShapeDtypeStruct], shardings: PyTree[Sharding]
) -> PyTree[jax.ShapeDtypeStruct]:
    return jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        tree,
        shardings,
    )


def _shardings(tree: PyTree[jax.ShapeDtypeStruct]) -> PyTree[Sharding]:
    return jax.tree.map(lambda x: x.sharding, tree)


def _bytes_on_a_device(tree: PyTree[jax.ShapeDtypeStruct]) -> int:
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def _moments(optimizer_state: PyTree[Array]) -> dict[str, PyTree[Array]]:
    return optax.tree.get(optimizer_state, "ScaleByAdamState")._asdict()


class Stepper:
    """`shapes` describes the state, shardings included, and `report` what became of each layer."""

    def __init__(self, job: Job, layout: Layout) -> None:
        _check_split(job, layout)
        self._job, self._layout, self._optimizer = job, layout, _optimizer(job.cfg.train)
        stock = job.stock_model.clone(batch_axes=BATCH_AXES if layout.mesh else ())
        self.loss = job.swapped_loss(stock, job.cfg.te)

        learned = jax.eval_shape(self._new_learned)
        self._learned = _placed(learned, layout.shardings(learned))
        self._batch = jax.tree.map(
            lambda x: _placed(x, layout.sharding(BATCH_AXES)), job.batch_shape
        )
        # Compiling gives the whole figure, but takes a while.
        memory.require(_bytes_on_a_device((self._learned, self._batch)))
        self._flags = {value: layout.replicated(np.bool_(value)) for value in (False, True)}
        # Under jit, it is traced once for both of its uses.
        self._step = jax.jit(self._update)
        with layout.in_force():
            self.report = te.explain(self.loss, self._learned["params"], self._batch)
            scales = te.init_scales(self._step, self._learned, self._batch, self._flags[True])
        self._new_scales = jax.device_get(scales)
        scales = jax.tree.map(lambda x: _placed(x, layout.sharding()), scales)
        self.shapes: State = {**self._learned, "scales": scales}

    def _new_learned(self) -> State:
        params = self._job.init(self._job.stock_model)
        return {"params": params, "optimizer": _moments(self._optimizer.init(params))}

    def _update(
        self, learned: State, batch: Batch, learn: jax.Array
    ) -> tuple[State, tuple[jax.Array, jax.Array]]:
        params = learned["params"]
        loss, grads = jax.value_and_grad(self.loss)(params, batch)
        optimizer_state = optax.tree.set(self._optimizer.init(params), **learned["optimizer"])
        updates, optimizer_state = self._optimizer.update(grads, optimizer_state, params)
        new = {
            "params": optax.apply_updates(params, updates),
            "optimizer": _moments(optimizer_state),
        }
        finite = jnp.isfinite(loss) & jnp.isfinite(optax.tree.norm(grads))
        return optax.tree.where(finite & learn, new, learned), (loss, finite)

    def new_scales(self) -> Scales:
        return jax.tree.map(self._layout.replicated, self._new_scales)

    def new_state(self) -> State:
        if self._layout.mesh:
            learned = jax.jit(self._new_learned, out_shardings=_shardings(self._learned))()
        else:
            # Op by op, each distinct shape compiles once, however many layers there are.
            learned = jax.device_put(self._new_learned(), self._layout.sharding())
        return {**learned, "scales": self.new_scales()}

    def compile(self) -> None:
        scales = self.shapes["scales"]
        scaled = te.with_scales(self._step) if scales else lambda _, *args: (self._step(*args), {})
        results = (_shardings(self._learned), self._layout.sharding()), _shardings(scales)
        with self._layout.in_force():
            step = jax.jit(scaled, donate_argnums=(0, 1), out_shardings=results)
            self._compiled = step.lower(
                scales, self._learned, self._batch, self._flags[True]
            ).compile()
        needs = self._compiled.memory_analysis()
        assert needs is not None
        memory.require(needs.argument_size_in_bytes + needs.temp_size_in_bytes)

    @functools.cached_property
    def _monitor(self) -> Monitor:
        """As `te.monitor`, but compiled once."""
        return Monitor(te.with_scales(jax.grad(self.loss)))

    def monitor(self, state: State, batch: Batch) -> Findings:
        with self._layout.in_force():
            return self._monitor(state["scales"], state["params"], batch)

    def __call__(
        self, state: State, batch: Batch, learn: bool = True
    ) -> tuple[State, jax.Array, jax.Array]:
        """The next state, the loss, and whether the step was finite. It uses `state` up.

        Only the scales change in a step that is not finite, or without `learn`. The latter
        measures a loss under the very numerics of training, with nothing more to compile.
        """
        learned = {part: state[part] for part in self._learned}
        (learned, (loss, finite)), scales = self._compiled(
            state["scales"], learned, batch, self._flags[learn]
        )
        return {**learned, "scales": scales}, loss, finite
