"""Many small arrays, joined and parted."""

import numpy as np
import pytest

from te_plugin.ops.pack.op import PACK, UNPACK

from helpers import assert_identical, on

SHAPES = [(), (1,), (3,), (2, 3)]


@pytest.mark.parametrize("seed", range(3))
def test_parts_keep_their_order_and_bits_however_their_shapes_follow_each_other(backend, seed):
    rng = np.random.default_rng(seed)
    shapes = tuple(SHAPES[i] for i in rng.integers(len(SHAPES), size=1 + 12 * seed))
    values = np.float32([-1, 0.5, 3, 1e-42, np.inf, np.nan])
    parts = [np.asarray(rng.choice(values, shape)) for shape in shapes]
    whole = PACK.on(on(backend))(parts)
    assert_identical(whole, np.concatenate([part.ravel() for part in parts]))
    assert_identical(UNPACK.on(on(backend))(whole, shapes=shapes), parts)
