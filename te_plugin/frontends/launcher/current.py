"""What the patched transforms know of the installation that is in force."""

from collections.abc import Callable
from typing import Any, Protocol

NO_GRADIENT = (
    "the program took no gradient with grad, value_and_grad or vjp. One that it imported or built "
    "before te.install is not seen, and neither is one in another process"
)


class InForce(Protocol):
    """`swapper` is None until `get_swapper` makes it."""

    swapper: Any

    def get_swapper(self) -> Any: ...


Current = Callable[[], InForce | None]
