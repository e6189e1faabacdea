import jax.numpy as jnp
import numpy as np
import pytest

import te_plugin as te

from helpers import normal

TYPES = [jnp.float8_e5m2, jnp.float8_e4m3fn, jnp.bfloat16, jnp.float16, jnp.float32]


@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
@pytest.mark.parametrize("dtype", TYPES)
def test_rounding_passes_and_a_mistake_does_not_at_any_size(dtype, size):
    x = normal(0, 1000)
    exact, rounded = np.float64(x) * size, np.asarray(x.astype(dtype)).astype(np.float64) * size
    te.testing.assert_allclose({"a": rounded}, {"a": exact}, dtype=dtype)
    for wrong in (exact * (1 + 4 * float(jnp.finfo(dtype).eps) ** (2 / 3)), exact * 0):
        with pytest.raises(AssertionError, match="'a'"):
            te.testing.assert_allclose({"a": wrong}, {"a": exact}, dtype=dtype)


def test_defaults_and_overrides():
    x = normal(0, 100)
    te.testing.assert_allclose(x.astype(jnp.bfloat16), x)
    te.testing.assert_allclose(x + 0.5, x, atol=0.6)
    for actual, desired in [
        (x * 1.001, x),
        (x[None], x),
        (x * np.nan, x * np.nan),
        (10**6, 10**6 + 1),
    ]:
        with pytest.raises(AssertionError):
            te.testing.assert_allclose(actual, desired)
