"""The activation between two stages, computed by the GEMM that makes its input or its cotangent.

Where a scale is stored or guessed, that GEMM's epilogue casts the values too. Otherwise it finds
only their amaxes, which spares the cast a pass.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jaxtyping import Array

from te_plugin.fused.dense_gemms import CastRows, DenseGemms, Request
from te_plugin.fused.pending import PendingProduct, computed
from te_plugin.fused.quantizer import Quantizer
from te_plugin.fused.stage import GradsNeeded, Stage, Weights, WgradOperands
from te_plugin.ops.cast.types import CastRequest, ScaleInputs
from te_plugin.ops.fused_matmul import hopper
from te_plugin.ops.fused_matmul.op import CAST, MEASURED, runs_fused
from te_plugin.ops.fused_matmul.types import ActivationSpec, Products
from te_plugin.quant.formats import Role
from te_plugin.quant.scaled_tensor import sizes_of
from te_plugin.quant.sources import Activated, Plain
from te_plugin.runtime.contexts import observer
from te_plugin.sharding.meshes import spans_devices


class _Value(NamedTuple):
    """One of the epilogue's values: who casts it, as what, and for whom."""

    quantizer: Quantizer
    role: Role
    request: Request


def _fusable(products: Sequence[PendingProduct], stage: Stage, role: Role) -> bool:
    """`stage` casts the values. The monitor needs them stored, so it sees them unfused."""
    first, rule = products[0], stage.quantizer.rule(role)
    return (
        not observer.value
        and all(each.fast and each.addend is None for each in products)
        and all(each.dtype in hopper.DTYPES for each in products)
        and stage.quantizer.backend == first.backend
        and not rule.blocks
        and runs_fused(first.backend, [first.lhs], [each.rhs for each in products])
    )


def _arguments(
    products: Sequence[PendingProduct], inputs: Products, name: str, values: Sequence[_Value]
) -> tuple[tuple[object, ...], ActivationSpec]:
    rules = tuple(value.quantizer.rule(value.role) for value in values)
    spec = ActivationSpec(name, products[0].dtype, rules, tuple(v.request[0] for v in values))
    rhs, biases = zip(*((each.rhs, each.bias) for each in products), strict=True)
    return (products[0].lhs, rhs, biases, inputs), spec


def _cast(
    products: Sequence[PendingProduct], inputs: Products, name: str, values: Sequence[_Value]
) -> tuple[Products, list[CastRows]]:
    """For values whose scales are stored or guessed."""
    laid_out = [
        value._replace(
            request=DenseGemms(value.quantizer, products[0].dtype).laid_out(
                products[0].lhs, value.role, value.request, sizes_of(products[0].lhs)[0]
            )
        )
        for value in values
    ]
    (arrays, spec), first = _arguments(products, inputs, name, laid_out), products[0]
    scales = tuple(v.quantizer.scale_inputs(v.role, v.request[1]) for v in values)
    outputs, results = CAST.on(first.backend, first.site)(*arrays, scales, spec=spec)
    return outputs, [
        CastRows.of(value.quantizer.recorded(done, value.role, value.request[1]), value.request[0])
        for value, done in zip(values, results, strict=True)
    ]


def _measured(
    products: Sequence[PendingProduct], inputs: Products, name: str, values: Sequence[_Value]
) -> tuple[Products, list[Array]]:
    (arrays, spec), first = _arguments(products, inputs, name, values), products[0]
    measure, scales = MEASURED.on(first.backend, first.site), (ScaleInputs(),) * len(values)
    outputs, amaxes = measure(*arrays, scales, spec=spec, written=True)
    return outputs, [amax for amax, _ in amaxes if amax is not None]


def _can_cast_later(
    product: PendingProduct, stage: Stage, weights: Sequence[Weights[Array]], needs: GradsNeeded
) -> bool:
    """Whether the backward pass should make the layout for the weight gradient.

    A cast that no epilogue takes would exchange its amaxes between devices by itself.
    """
    quantizer, features = stage.quantizer, weights[0].kernel.size // stage.width
    exchanges = spans_devices(product.lhs)
    return needs.input and (not exchanges or quantizer.accumulates_fast("dgrad", features))


def forward(
    inputs: Sequence[PendingProduct | Array],
    name: str,
    stage: Stage,
    weights: Sequence[Weights[Array]],
    needs: GradsNeeded,
) -> tuple[Sequence[Array], CastRows | None]:
    """The activation's inputs, and if it was fused, its cast for `stage`.

    An epilogue casts no layout for the weight gradient. Under remat, recomputing that would repeat
    the GEMM. The backward pass reads the inputs anyway, and makes it then.
    """
    products = [each for each in inputs if isinstance(each, PendingProduct)]
    trained = any(need.kernel for need in needs.weights)
    delayed = bool(stage.quantizer.rule("input").history) if products else False
    if (
        not products
        or stage.dtype != products[0].dtype
        or (delayed and trained and not _can_cast_later(products[0], stage, weights, needs))
        or not _fusable(products, stage, "input")
    ):
        return computed(inputs), None
    readers = stage.layer_refs([w.layer for w in weights])
    casts = delayed or stage.quantizer.per_token
    value = _Value(stage.quantizer, "input", (CastRequest(True, trained and not casts), readers))
    if casts:
        outputs, (rows,) = _cast(products, (), name, [value])
        return [each.finish(y) for each, y in zip(products, outputs, strict=True)], rows
    outputs, (amax,) = _measured(products, (), name, [value])
    x, *linear = (each.finish(y) for each, y in zip(products, outputs, strict=True))
    source = Activated(x, linear[0] if linear else None, None, name, stage.dtype)
    # A remat policy that saves the products then saves their amax too, and so repeats no GEMM.
    amaxes, gemms = [products[0].finish(amax)], DenseGemms(stage.quantizer, stage.dtype)
    return [x, *linear], gemms.cast_rows(source, "input", [value.request], amaxes=amaxes)[0]


def backward(
    source: Activated,
    cotangent: PendingProduct,
    stages: tuple[Stage, Stage],
    requests: Sequence[Request],
    later: WgradOperands,
) -> tuple[Activated | list[CastRows], WgradOperands]:
    """The gradients of the activation's inputs, as a source or cast for the first of `stages`.

    `later` is for the second stage's weight gradients, and may get its input from here.
    """
    before, after = stages
    if (
        source.clamps
        or source.dtype != cotangent.dtype
        or not _fusable([cotangent], before, "grad")
    ):
        return source.backward(computed([cotangent])[0]), later
    inputs = tuple(x for x in (source.x, source.linear) if x is not None)
    values = [_Value(before.quantizer, "grad", request) for request in requests]
    rule, again = before.quantizer.rule("grad"), list[_Value]()
    if isinstance(later.input, Activated):
        quantizer = after.quantizer.with_input(per_token=False)
        own, request = quantizer.rule("input"), CastRequest(columnwise=True)
        # One launch makes one kind of guess.
        if (own.sampled, own.checked) == (rule.sampled, rule.checked):
            again = [_Value(quantizer, "input", (request, after.layer_refs(later.layers)))]
    arguments = [cotangent], inputs, source.activation, values + again
    # Shards would have to agree on a guess, and then on whether it held.
    if rule.history or (rule.sampled and not spans_devices(cotangent.lhs)):
        cast = _cast(*arguments)[1]
        return cast[: len(values)], later._replace(input=cast[-1].by_tokens) if again else later
    (written,), amaxes = _measured(*arguments)
    if again:
        later = later._replace(input=after.cast_again(source, later.layers, [amaxes.pop()]))
    dinputs = Plain(written) if source.linear is None else source.backward(written)
    gemms = DenseGemms(before.quantizer, before.dtype)
    return gemms.cast_rows(dinputs, "grad", requests, amaxes=amaxes), later
