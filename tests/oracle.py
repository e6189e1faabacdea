"""The recipes in NumPy, written from their definition and sharing no code with the package."""

import ml_dtypes
import numpy as np

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
FLOAT_MAX = np.finfo(np.float32).max


def limit(dtype):
    return np.float32(ml_dtypes.finfo(dtype).max)


@np.errstate(all="ignore")
def scale_of(x, dtype, power_of_two=False):
    amax = np.abs(np.asarray(x).astype(np.float32)).max(initial=0)
    if amax == 0 or not np.isfinite(amax):
        return np.float32(1)
    scale = np.minimum(limit(dtype) / amax, FLOAT_MAX)
    return np.float32(2 ** np.floor(np.log2(float(scale)))) if power_of_two else scale


@np.errstate(all="ignore")
def cast(x, scale, dtype):
    x = np.asarray(x).astype(np.float32)
    data = np.clip(x * np.float32(scale), -limit(dtype), limit(dtype)).astype(dtype)
    return np.where(np.isfinite(x), data.view(np.uint8), np.uint8(0x7F)).view(dtype)


def fake_quantized(x, dtype):
    scale = scale_of(x, dtype)
    return cast(x, scale, dtype).astype(np.float64) / float(scale)


def dense(x, kernel, bias, dy, grad_dtype=E5M2):
    """The output, and the gradients of x, kernel and bias."""
    xq, wq = fake_quantized(x, E4M3), fake_quantized(kernel, E4M3)
    dyq = fake_quantized(dy, grad_dtype)
    dbias = np.asarray(dy).astype(np.float64).sum(0)
    return xq @ wq + np.asarray(bias).astype(np.float64), (dyq @ wq.T, xq.T @ dyq, dbias)
