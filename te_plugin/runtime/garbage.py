"""Keeps Python's garbage collector from slowing the trace of a large program."""

import contextlib
import gc
from collections.abc import Iterator

_NEVER = 2**31 - 1


@contextlib.contextmanager
def older_collections_deferred() -> Iterator[None]:
    """The youngest garbage is still collected, and the rest waits for the end of the block.

    A growing jaxpr sets off one collection after another, which walk it and free next to nothing.
    One that is dropped within the block is then walked only once, and brings on no full collection.
    """
    young, middle, full = gc.get_threshold()
    if middle == _NEVER:
        # An enclosing block, or another thread's, will put the threshold back.
        yield
        return
    # Full collections are counted in middle ones, so they wait too.
    gc.set_threshold(young, _NEVER, full)
    try:
        yield
    finally:
        young, _, full = gc.get_threshold()
        gc.set_threshold(young, middle, full)
