"""The recipes in NumPy, written from their definition and sharing no code with the package."""

import ml_dtypes
import numpy as np

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
FLOAT_MAX = np.finfo(np.float32).max


def limit(dtype):
    return np.float32(ml_dtypes.finfo(dtype).max)


@np.errstate(all="ignore")
def scale_of(x, dtype, power_of_two=False):
    x = np.asarray(x).astype(np.float32)
    amax = np.abs(x[np.isfinite(x)]).max(initial=0)
    if amax == 0:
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


E2M1_GRID = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6])
HADAMARD = np.kron(*[np.kron(*[np.array([[1, 1], [1, -1]])] * 2)] * 2) / 4
HADAMARD[[3, 5, 6, 7, 8, 9, 10, 12, 14, 15]] *= -1


def e2m1(x):
    distance = np.abs(np.minimum(np.abs(np.float64(x)), 6)[..., None] - E2M1_GRID)
    # Of two nearest values, the one with an even code.
    return np.copysign(E2M1_GRID[np.argmin(distance + 1e-12 * (np.arange(8) % 2), -1)], x)


def rotated(x):
    x = np.pad(np.float64(x), [(0, 0), (0, -x.shape[1] % 16)])
    return np.float32(x.reshape(len(x), -1, 16) @ HADAMARD).reshape(x.shape)


@np.errstate(all="ignore")
def by_blocks(x, kind, block, dtype=E4M3):
    """A matrix's elements, block scales and decoded values. `kind` says what the scales are."""
    x = np.asarray(x).astype(np.float32)
    data, values = np.zeros(x.shape, np.float32), np.zeros(x.shape)
    scales = np.zeros([-(-n // b) for n, b in zip(x.shape, block, strict=True)], np.float32)
    one, peak = np.float32(1), np.abs(x).max()
    whole = np.minimum(np.float32(2688) / peak, FLOAT_MAX) if peak else one
    for i, j in np.ndindex(scales.shape):
        at = np.s_[i * block[0] : (i + 1) * block[0], j * block[1] : (j + 1) * block[1]]
        amax = np.abs(x[at]).max()
        if kind == "e4m3":
            scales[i, j] = d = np.float32(cast(amax, whole * np.float32(1 / 6), E4M3))
            data[at] = e2m1(x[at] * np.minimum(one / (d * (one / whole)), FLOAT_MAX))
            factor = float(d) * float(peak) / 2688
        elif kind == "e8m0":
            ratio = float(amax * (one / limit(dtype)))
            scales[i, j] = byte = np.clip(np.ceil(np.log2(ratio)) + 127, 0, 254)
            data[at], factor = cast(x[at], 2.0 ** (127 - byte), dtype), 2.0 ** (byte - 127)
        else:
            scale = scale_of(x[at], dtype, kind == "power of two")
            data[at], scales[i, j], factor = (
                cast(x[at], scale, dtype),
                one / scale,
                1 / float(scale),
            )
        values[at] = np.float64(data[at]) * factor
    return data, scales, values


def finite_amax(x):
    x = np.asarray(x).astype(np.float64)
    return np.abs(x[np.isfinite(x)]).max(initial=0)


def power_within(top, amax):
    return np.float32(2.0 ** min(np.floor(np.log2(top / amax)), 126) if amax else 2.0**126)


def fits(x, scale, dtype):
    return finite_amax(x) * float(scale) <= limit(dtype) * 33 / 32


def sampled_scale(x, dtype):
    """A guess from 128 columns of each 256 rows, along the diagonal, if the matrix fits it."""
    runs, across = -(-x.shape[0] // 256), -(-x.shape[1] // 128)
    pieces = (x[256 * i :, i * across // runs * 128 :][:256, :128] for i in range(runs))
    sample = max(map(finite_amax, pieces))
    guess = power_within(limit(dtype) / 8, sample)
    return guess if sample and fits(x, guess, dtype) else scale_of(x, dtype, True)


def token_scales(x, sampled=False):
    def one(row):
        guess = power_within(448 / 64, finite_amax(row[:64]))
        return guess if sampled and fits(row, guess, E4M3) else power_within(448, finite_amax(row))

    return np.float32([one(row) for row in np.asarray(x)])[:, None]
