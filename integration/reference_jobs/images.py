"""Classifies images that are stored in MNIST's format, such as Fashion-MNIST."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from te_plugin.errors import UsageError

from . import fitting

_UNSIGNED_BYTES = 8


def read_idx(folder: Path, name: str, rank: int) -> np.ndarray:
    """An IDX file of bytes, plain or gzipped."""
    names = (f"{name}-idx{rank}-ubyte", f"{name}.idx{rank}-ubyte", f"{name}-idx{rank}-ubyte.gz")
    path = next((folder / name for name in names if (folder / name).is_file()), None)
    if path is None:
        raise UsageError(f"{folder} has no {names[0]}, gzipped or not. Check data.name.")
    try:
        raw = path.read_bytes()
        raw = gzip.decompress(raw) if raw.startswith(b"\x1f\x8b") else raw
        magic, *shape = struct.unpack_from(f">{rank + 1}I", raw)
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise UsageError(f"Cannot read {path}: {error}. Copy it again.") from None
    values = np.frombuffer(raw, np.uint8, offset=4 * (rank + 1))
    if magic != _UNSIGNED_BYTES << 8 | rank or not 0 < values.size == math.prod(shape):
        raise UsageError(f"{path} is not a whole IDX file of bytes, of rank {rank}. Copy it again.")
    return values.reshape(shape)


def load(folder: Path) -> tuple[fitting.Examples, fitting.Examples]:
    def part(name: str) -> fitting.Examples:
        images, labels = (
            read_idx(folder, f"{name}-images", 3),
            read_idx(folder, f"{name}-labels", 1),
        )
        if len(images) != len(labels):
            raise UsageError(
                f"{folder} has {len(images)} {name} images and {len(labels)} labels. "
                "Take all four files from one data set."
            )
        return fitting.Examples(images, labels.astype(np.int32))

    return part("train"), part("t10k")


class Classifier(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = nn.Conv(8, (4, 4), strides=4)(images[..., None] / 127.5 - 1)
        x = nn.relu(x).reshape(len(x), -1)
        for width in (128, 128):
            x = nn.relu(nn.Dense(width, dtype=jnp.bfloat16)(x))
        return nn.Dense(self.classes, dtype=jnp.bfloat16)(x).astype(jnp.float32)


TASK = fitting.Task(load, Classifier)

if __name__ == "__main__":
    fitting.main(TASK, "images")
