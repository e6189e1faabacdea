"""What the patched transforms know of the installation that is in force."""

from collections.abc import Callable
from typing import Any, Protocol


class InForce(Protocol):
    """`swapper` is None before the first gradient, which makes it by `get_swapper`."""

    swapper: Any

    def get_swapper(self) -> Any: ...


Current = Callable[[], InForce | None]
