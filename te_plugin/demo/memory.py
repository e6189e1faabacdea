"""Reads memory use, and refuses a job that cannot fit."""

import contextlib
from collections.abc import Iterator

import jax
import psutil

from te_plugin.errors import UsageError

_REPAIR = "Lower train.batch_size or the model's size, or spread it over devices with mesh.fsdp."


def reading() -> dict[str, float | None]:
    """MiB in use on the first device and on the host. A CPU's allocator reports no peak."""
    stats = jax.local_devices()[0].memory_stats()
    in_use = stats["bytes_in_use"] if stats else sum(x.nbytes for x in jax.live_arrays())
    return {
        "device_mib": in_use / 2**20,
        "device_peak_mib": stats["peak_bytes_in_use"] / 2**20 if stats else None,
        "host_mib": psutil.Process().memory_info().rss / 2**20,
    }


def require(needed: int) -> None:
    """On a CPU, asking for too much gets the process killed with no message."""
    device = jax.local_devices()[0]
    whole = psutil.virtual_memory().total if device.platform == "cpu" else None
    limit = (device.memory_stats() or {}).get("bytes_limit", whole)
    if limit and needed > limit:
        raise UsageError(
            f"This job needs at least {needed / 2**30:,.1f} GiB on each device, and the "
            f"{device.device_kind} offers {limit / 2**30:,.1f}. {_REPAIR}"
        )


@contextlib.contextmanager
def explaining_exhaustion() -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise UsageError(f"{str(error).splitlines()[0]} {_REPAIR}") from None
