"""What a recipe is made of: the format, blocks and scale rule of one operand."""

import dataclasses
from typing import Literal, NamedTuple

E4M3, E5M2, E2M1, E8M0 = "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn", "float8_e8m0fnu"
WHOLE = 0

# A projection's three GEMMs: forward, the input's gradient and the kernel's gradient.
Gemm = Literal["fprop", "dgrad", "wgrad"]
# Their operands.
Role = Literal["input", "kernel", "grad"]


@dataclasses.dataclass(frozen=True)
class History:
    """A scale that is taken from the amaxes of earlier steps. If `checked`, it is only a guess."""

    length: int
    margin: int
    most_recent: bool
    checked: bool = False


@dataclasses.dataclass(frozen=True)
class Blocks:
    """Runs of `length` elements along a GEMM's contraction, or WHOLE vectors, with a scale each.

    A `square` block covers `length` vectors too. E4M3 scales come with one for the whole tensor.
    """

    length: int
    square: bool = False
    scale_dtype: str = "float32"

    @property
    def width(self) -> int:
        return self.length if self.square else 1

    @property
    def two_level(self) -> bool:
        return self.scale_dtype == E4M3


@dataclasses.dataclass(frozen=True)
class Cast:
    """With no `blocks` the tensor has one scale.

    `hadamard` transforms the column-wise layout first. With a `seed`, E2M1 rounds stochastically.

    If `sampled`, a scale is guessed from some of the elements, as `guesses.py` describes. With
    `per_token`, the row-wise layout has a scale for each row, and a transpose of it has one again.
    """

    dtype: str
    power_of_two: bool = False
    history: History | None = None
    blocks: Blocks | None = None
    hadamard: bool = False
    seed: int | None = None
    sampled: bool = False
    per_token: bool = False

    @property
    def checked(self) -> bool:
        """Whether a tensor is cast again if its scale turns out wrong."""
        return self.sampled or bool(self.history and self.history.checked)

    @property
    def by_vector(self) -> bool:
        """Whether a scale is that of one whole vector."""
        return self.per_token or bool(self.blocks and self.blocks.length == WHOLE)

    @property
    def storage(self) -> str:
        """E2M1 values are held as E4M3, which has them all, so that every element is one byte."""
        return E4M3 if self.dtype == E2M1 else self.dtype

    @property
    def block_length(self) -> int:
        """What a contracted axis must be a multiple of, to end where a block does."""
        return self.blocks.length or 1 if self.blocks else 1

    @property
    def symmetric(self) -> bool:
        """Whether one layout is the transpose of the other."""
        return self.blocks is None or (self.blocks.square and not self.hadamard)

    @property
    def measured_first(self) -> bool:
        """Whether blocks need an amax from beyond themselves."""
        return self.blocks is not None and (self.blocks.length == WHOLE or self.blocks.two_level)

    @property
    def fits_bfloat16(self) -> bool:
        """Whether each element times its block's scale is a bfloat16 number."""
        return self.blocks is not None and (
            self.power_of_two or self.blocks.scale_dtype != "float32"
        )


# What a GEMM is told of a tensor that was cast `per_token`.
BY_TOKEN = Cast(E4M3, power_of_two=True, blocks=Blocks(WHOLE), per_token=True)


class Casts(NamedTuple):
    input: Cast
    kernel: Cast
    grad: Cast
