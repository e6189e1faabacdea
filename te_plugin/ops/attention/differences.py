"""Masks that bound the difference of two positions, which may wrap around in int32."""

import dataclasses

import jax
import jax.numpy as jnp

from te_plugin.ops.attention.visibility import (
    KeyMarks,
    Mask,
    Order,
    QueryMarks,
    RowFlags,
    Visibility,
)
from te_plugin.quant.pytrees import static

_LEAST, _GREATEST = -(2**31), 2**31 - 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Difference:
    """A key is visible where `query - key`, or its `absolute` value, is at most `bound`.

    With `strict` it must be less. No orders say this where the difference wraps around.
    """

    query: QueryMarks
    key: KeyMarks
    bound: QueryMarks
    strict: bool = static()
    absolute: bool = static()
    shows_self: bool = static()

    def dense(self) -> Mask:
        difference = jnp.abs(self.query - self.key) if self.absolute else self.query - self.key
        return difference < self.bound if self.strict else difference <= self.bound

    def as_orders(self) -> tuple[Visibility, RowFlags]:
        """What a kernel can read, and the rows in which that may be wrong."""
        query, bound = self.query, self.bound - 1 if self.strict else self.bound
        wrong = bound > self.bound
        for key in self.key.min(3, keepdims=True), self.key.max(3, keepdims=True):
            wrong |= ((query >= key) != (query - key >= 0)) | (query - key == _LEAST)
        first, last = query - bound, query + bound
        wrong |= (bound < 0) & ((first < query) | (last > query))
        orders = [Order(~jnp.where((bound > 0) & (first > query), _LEAST, first), ~self.key)]
        if self.absolute:
            orders.append(Order(jnp.where((bound > 0) & (last < query), _GREATEST, last), self.key))
        return Visibility(orders=tuple(orders), shows_self=self.shows_self), wrong
