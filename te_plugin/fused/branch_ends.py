"""A branch's end: a gate or a norm between a projection and its residual sum, in two halves."""

import dataclasses
from typing import Generic, NamedTuple, TypeVar

from jaxtyping import Array

from te_plugin.fused.dense_gemms import Rows
from te_plugin.ops.norm.op import NORM_BACKWARD, NORM_FORWARD
from te_plugin.quant.sources import GatedSum, GateGradient, Normalized, Plain
from te_plugin.runtime.resolver import Backend

T = TypeVar("T")


# What a forward half keeps. A gate's lacks only the cotangent.
Kept = GateGradient | Normalized


class Ended(NamedTuple):
    """A gate also gives its `branch`, from which the next norm can add up the total itself."""

    total: Rows | None
    kept: Kept | None = None
    branch: Rows | None = None


class EndVectors(NamedTuple, Generic[T]):
    """A gate, or a norm's vectors, as `quant/examples.py` has them."""

    gate: T | None = None
    gamma: T | None = None
    beta: T | None = None


@dataclasses.dataclass(frozen=True)
class Gated:
    """residual + gate * branch. The gate's gradient is found in the cast of the branch's."""

    def forward(
        self, _: Backend, branch: Rows, residual: Rows, own: EndVectors[Array], learns: bool
    ) -> Ended:
        """The sum is plain JAX, which XLA drops if the next norm's kernel computes it too."""
        assert own.gate is not None
        (total,) = GatedSum(residual, own.gate, branch).values()
        kept = GateGradient(None, own.gate, branch if learns else None, branch.dtype)  # type: ignore[arg-type]
        return Ended(total, kept, branch)


@dataclasses.dataclass(frozen=True)
class Normed:
    """residual + norm(branch)."""

    centered: bool
    epsilon: float

    def forward(
        self, backend: Backend, branch: Rows, residual: Rows, own: EndVectors[Array], _: bool
    ) -> Ended:
        norm, total = NORM_FORWARD.on(backend)(
            *(branch, own.gamma, own.beta, residual),
            centered=self.centered,
            epsilon=self.epsilon,
            dtype=branch.dtype,
            write=True,
            measure=False,
        )
        assert total is not None
        # The op returns copies of these, which a scan would save beside the originals.
        return Ended(total, dataclasses.replace(norm, x=branch, gamma=own.gamma, beta=own.beta))


End = Gated | Normed


def backward(
    backend: Backend, kept: Kept | None, cotangent: Rows
) -> tuple[Plain | GateGradient, EndVectors[Array]]:
    """The branch's gradient, given the sum's, and the gradients of a norm's vectors."""
    if isinstance(kept, Normalized):
        dbranch, dgamma, dbeta = NORM_BACKWARD.on(backend)(kept, cotangent, None)
        return Plain(dbranch), EndVectors(gamma=dgamma, beta=dbeta)
    return dataclasses.replace(kept, x=cotangent) if kept else Plain(cotangent), EndVectors()


def gradients(
    dbranch: Plain | GateGradient, dvectors: EndVectors[Array], from_cast: Array | None
) -> EndVectors[Array]:
    """What `backward` gave, with a gate's. Where only the gate learns, no cast has found that."""
    if not isinstance(dbranch, GateGradient):
        return dvectors
    return EndVectors(gate=dbranch.gate_gradient() if from_cast is None else from_cast)
