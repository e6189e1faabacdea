"""Help for declaring dataclasses that are pytrees."""

import dataclasses
from typing import Any


def static(**kwargs: Any) -> Any:
    """A dataclass field that is part of the pytree's structure."""
    return dataclasses.field(metadata={"static": True}, **kwargs)
