import jax
import jax.numpy as jnp
import numpy as np

from te_plugin.recipe import History
from te_plugin.step.histories import Tracked, advance_all

from helpers import assert_identical, on


def test_many_histories_advance_as_each_would_alone(backend):
    rng = np.random.default_rng(0)
    tracked = [
        Tracked(*(rng.random(s, np.float32) for s in (stack, (*stack, 300), stack)), limit)
        for stack, limit in [((), 448.0), ((3,), 57344.0), ((2, 2), 448.0)] * 30
    ]

    def advance(arrays):
        rebuilt = [Tracked(*own, t.limit) for own, t in zip(arrays, tracked, strict=True)]
        return advance_all(on(backend), rebuilt, History(300, 1, False))

    results = jax.jit(advance)([tuple(map(jnp.asarray, t[:3])) for t in tracked])
    for t, state in zip(tracked, results, strict=True):
        history = np.concatenate([np.asarray(t.amax)[..., None], t.amax_history[..., 1:]], -1)
        scale = np.float32(t.limit) / history.max(-1) / np.float32(2)
        history = np.roll(history, -1, -1)
        history[..., 0] = 0
        assert_identical(state, (scale, history))
