"""Help for testing models that run in low precision."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from te_plugin.errors import UsageError

__all__ = ["assert_allclose"]


def assert_allclose(
    actual: Any,
    desired: Any,
    *,
    dtype: DTypeLike | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Compares two arrays or pytrees to the precision of `dtype`, by default the coarser one's.

    `rtol` defaults to eps ** (2 / 3): 0.25 for E4M3, 0.039 for bfloat16, 2.4e-5 for float32.
    `atol` defaults to that times the root mean square of `desired`, as sums err in proportion to
    their terms. Integers must be equal. A NaN never passes.
    """
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise UsageError(f"dtype is {jnp.dtype(dtype)}. Give a floating-point type.")

    def compare(path: Any, ours: Any, theirs: Any) -> None:
        ours, theirs, where = np.asarray(ours), np.asarray(theirs), jax.tree_util.keystr(path)
        if ours.shape != theirs.shape:
            raise AssertionError(f"The shapes differ{where}: {ours.shape} and {theirs.shape}.")
        types = [dtype] if dtype else [ours.dtype, theirs.dtype]
        floats = [kind for kind in types if jnp.issubdtype(kind, jnp.floating)]
        default = max((float(jnp.finfo(kind).eps) for kind in floats), default=0.0) ** (2 / 3)
        ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
        finite = theirs[np.isfinite(theirs)]
        typical = np.sqrt(np.mean(np.square(finite))) if finite.size else 0.0
        np.testing.assert_allclose(
            ours,
            theirs,
            rtol=default if rtol is None else rtol,
            atol=default * typical if atol is None else atol,
            equal_nan=False,
            err_msg=where,
        )

    jax.tree.map_with_path(compare, actual, desired)
