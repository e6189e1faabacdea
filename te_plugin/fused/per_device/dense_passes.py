"""One device's share of a dense chain's two passes."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, PyTree

from te_plugin.fused import joints
from te_plugin.fused.dense_gemms import CastRows, DenseGemms, Factor, Request, Rows
from te_plugin.fused.pending import PendingProduct, computed
from te_plugin.fused.per_device.dense_plan import HIDDEN, DensePlanner, at, source_labels
from te_plugin.fused.per_device.shares import Stages, added_up, beyond, chain_op, gathered
from te_plugin.fused.prologues import ActivationPrologue
from te_plugin.fused.stage import GradsNeeded, Residuals, Stage, Weights, WgradOperands
from te_plugin.ops.cast.op import MEASURE
from te_plugin.ops.cast.types import CastRequest, ScaleInputs
from te_plugin.ops.dimensions import STRADDLING, WIDTH
from te_plugin.ops.dispatch import Device
from te_plugin.ops.matmul.op import MATMUL, materialized, side_names
from te_plugin.ops.matmul.reference import with_epilogue
from te_plugin.ops.norm.op import backward_local
from te_plugin.ops.transpose.cuda import ALIGNMENT
from te_plugin.quant.scaled_tensor import LazyTranspose, Operand, ScaledTensor, sizes_of
from te_plugin.quant.sources import GateGradient, Normalized, Plain
from te_plugin.sharding.shards import max_magnitude
from te_plugin.sharding.wrapper import DimNames

# A norm's result is cast by token already. Any other input is cast here, in each pass.
Input = ScaledTensor | Rows
Cotangent = Plain | GateGradient
ByStage = tuple[tuple[Weights[PyTree], ...], ...]
# Copying a cotangent this much narrower than the input costs far less than reading the input again.
_NARROW = 8


class Gradients(NamedTuple):
    """`weights` has those of kernels and biases, and `gates` those of the last stage's gates."""

    x: Rows | None
    gamma: Array | None
    beta: Array | None
    weights: ByStage
    gates: tuple[Array | None, ...]


def _labels(*parts: Sequence[str] | str) -> str:
    return " ".join(part if isinstance(part, str) else " ".join(part) for part in parts)


def _input_labels(x: Input | None, plan: DensePlanner) -> PyTree[str]:
    if isinstance(x, ScaledTensor):
        return side_names(x, at("in", plan.tokens), ["k@in"])[0]
    return _labels(at("x", plan.tokens), "k@in")


def _kernel_labels(kernel: Operand | None, free: str, contracted: str) -> PyTree[str]:
    return kernel and side_names(kernel, [f"{free}@w"], [f"{contracted}@w"])[0]


def _hidden_labels(hidden: Sequence[Rows], plan: DensePlanner) -> PyTree[str]:
    return (_labels(at("hidden", [*plan.tokens, HIDDEN])),) * len(hidden)


def _forward_names(
    out: PyTree, x: Input, weights: ByStage, *, plan: DensePlanner, **_: object
) -> DimNames:
    def own(w: Weights[Array], depth: str, name: str) -> Weights[PyTree]:
        bias = f"{name}@{'in' if name == HIDDEN else 'y'}"
        rows = _labels(at("y", [*plan.tokens, name]))
        return Weights(None, bias, rows, cast=_kernel_labels(w.cast, name, depth))

    of_weights = tuple(
        tuple(own(w, depth, name) for w, name in zip(ws, features, strict=True))
        for ws, (depth, features) in zip(weights, plan.widths, strict=True)
    )
    results = tuple(_labels(at("y", [*plan.tokens, name])) for name in plan.results)
    operands = {"input": _input_labels(x, plan), "kernel": of_weights}
    names = results, _hidden_labels(out[1], plan)
    return DimNames(operands, names, repair=STRADDLING, terms=plan.terms, planner=plan)


def _is_scattered(device: Device, plan: DensePlanner, place: str) -> bool:
    return device.axes(at(place, plan.tokens)) != device.axes(at("in", plan.tokens))


def _by_token(device: Device, plan: DensePlanner, stage: Stage, x: Input) -> ScaledTensor:
    """Tokens that other devices hold are cast there, and gathered in 8 bits."""
    if isinstance(x, ScaledTensor):
        return x
    request = CastRequest(True), stage.layer_refs([None] * len(stage.projections))
    (own,) = stage.quantizer(Plain(x), "input", [request])
    labels = at("in", plan.tokens), at("x", plan.tokens)
    return jax.tree.map(lambda part: gathered(device, part, *labels), own.rowwise)


def _forward(
    device: Device,
    x: Input,
    weights: ByStage,
    *,
    stages: Stages,
    joint: ActivationPrologue | None,
    plan: DensePlanner,
) -> tuple[tuple[Rows, ...], tuple[Rows, ...]]:
    """The last stage's results, and an activation's inputs."""

    def project(stage: Stage, ws: PyTree, source: PyTree, rows: CastRows | None) -> PyTree:
        return stage.forward(source, ws, None, GradsNeeded(False, ()), rows)[0]

    source, hidden = None, tuple[Rows, ...]()
    rows: CastRows | None = CastRows(_by_token(device, plan, stages[0], x), None)
    if joint:
        products = project(stages[0], weights[0], None, rows)
        products, rows = [products[p] for p in joint.reads], None
        if not joint.clamps:
            own = stages[1], weights[1], GradsNeeded(False, ())
            products, rows = joints.forward(products, joint.name, *own)
        hidden = tuple(computed(products))
        source = joint.source(hidden, stages[1].dtype)
    if not (axes := device.axes(at("in", [plan.widths[-1][0]]))):
        return tuple(computed(project(stages[-1], weights[-1], source, rows))), hidden

    def total(share: Rows, w: Weights[Array], name: str) -> Rows:
        dims = [*plan.tokens, name]
        y = added_up(device, share, axes, at("in", dims), at("y", dims))
        return with_epilogue(y, w.bias, w.residual, y.dtype)

    bare = [w._replace(bias=None, residual=None) for w in weights[-1]]
    shares = computed(project(stages[-1], bare, source, rows))
    return tuple(map(total, shares, weights[-1], plan.results)), hidden


def _backward_names(
    out: Gradients,
    norm: Normalized | None,
    x: Input | None,
    hidden: tuple[Rows, ...],
    kernels: tuple[tuple[Operand | None, ...], ...],
    cotangents: tuple[Cotangent | None, ...],
    *_: Rows | None,
    stages: Stages,
    plan: DensePlanner,
    **__: object,
) -> DimNames:
    def gradient(s: int, p: int) -> Weights[PyTree]:
        depth, name = plan.widths[s][0], plan.widths[s][1][p]
        dims = at(f"dw{s}.{p}", [depth, name])[:: -1 if stages[s].projections[p].transposed else 1]
        return Weights(_labels(dims), f"{name}@in")

    rows = _labels(at("x", [*plan.tokens, WIDTH]))
    of_norm: PyTree = norm and source_labels(norm, "x", "k@x")
    of_cotangents = tuple(
        dy and source_labels(dy, "y", f"{name}@dy")
        for dy, name in zip(cotangents, plan.results, strict=True)
    )
    operands = {
        "input": of_norm,
        "cast input": _input_labels(x, plan),
        "hidden": _hidden_labels(hidden, plan),
        "kernel": tuple(
            tuple(_kernel_labels(k, depth, name) for k, name in zip(own, features, strict=True))
            for own, (depth, features) in zip(kernels, plan.widths, strict=True)
        ),
        "grad": of_cotangents,
        "addend": rows,
        "residual grad": rows,
    }
    results = Gradients(
        rows,  # type: ignore[arg-type]
        of_norm and of_norm.gamma,
        of_norm and of_norm.beta,
        tuple(tuple(gradient(s, p) for p in range(n)) for s, n in enumerate(plan.counts)),
        tuple(getattr(names, "gate", None) for names in of_cotangents),
    )
    return DimNames(operands, results, repair=STRADDLING, terms=plan.terms, planner=plan)


def _cast_cotangent(
    device: Device, plan: DensePlanner, stage: Stage, source: Cotangent, request: Request
) -> CastRows:
    """A GEMM takes one scale for it. So devices that gather it from each other agree on theirs."""
    inner, outer = at("in", plan.tokens), at("y", plan.tokens)
    if _is_scattered(device, plan, "y"):
        (want, layers), rule = request, stage.quantizer.rule("grad")
        wanted = want._replace(rowwise=want.rowwise or want.columnwise, columnwise=False)
        measure = MEASURE.alone(device.backend)
        ((amax, _),) = measure(source, (ScaleInputs(),), rule=rule, wanted=(wanted,))
        axes = sum((beyond(device, *pair) for pair in zip(outer, inner, strict=True)), ())
        amaxes = [max_magnitude(amax, axes)]
        (done,) = stage.quantizer(source, "grad", [(wanted, layers)], amaxes=amaxes)
        if own := done.rowwise:
            own = dataclasses.replace(own, data=gathered(device, own.data, inner, outer))
        rows = CastRows.of(done._replace(rowwise=own), want)
    else:
        (rows,) = DenseGemms(stage.quantizer, stage.dtype).cast_rows(source, "grad", [request])
    examples = 0 if rows.gate_grad is None else rows.gate_grad.ndim - 1
    return rows._replace(
        column_sum=device.sum(rows.column_sum, outer),
        gate_grad=device.sum(rows.gate_grad, outer[examples:]),
    )


def _by_tokens(device: Device, plan: DensePlanner, stage: Stage, x: Input | None) -> Factor | None:
    """The input, as all the weights' gradients take it."""
    if x is None:
        return None
    if not (isinstance(x, ScaledTensor) or _is_scattered(device, plan, "x")):
        return stage.cast_again(Plain(x), [None] * len(stage.projections))
    lazy = LazyTranspose(_by_token(device, plan, stage, x))
    return lazy if sizes_of(lazy)[1] % ALIGNMENT else materialized(device, lazy)


def _counted_once(device: Device, kernel: Operand | None, name: str, axes: PyTree) -> PyTree:
    """Of the devices that have the same share of a projection, only one may add it to the sum."""
    copies = tuple(axis for axis in axes if axis not in device.axes([f"{name}@in"]))
    if not (copies and kernel):
        return kernel
    tensor = kernel.tensor if isinstance(kernel, LazyTranspose) else kernel
    scale_inv = jnp.where(lax.axis_index(copies) == 0, tensor.scale_inv, 0)
    tensor = dataclasses.replace(tensor, scale_inv=scale_inv)
    return LazyTranspose(tensor) if isinstance(kernel, LazyTranspose) else tensor


def _narrow_together(stage: Stage, operands: WgradOperands) -> list[Weights[Array | None]]:
    """The weights' gradients. Those of narrow shares are one GEMM, which reads the input once."""
    x, own = operands.input, enumerate(operands.cotangents)
    stored = {p: dy for p, dy in own if isinstance(dy, ScaledTensor)}
    width = len(x.data) if isinstance(x, ScaledTensor) else 0
    narrow = {p: dy for p, dy in stored.items() if len(dy.data) * _NARROW <= width}
    if len(narrow) < 2 or not isinstance(x, ScaledTensor):
        return list(stage.weight_gradients(operands))
    others = [None if p in narrow else dy for p, dy in enumerate(operands.cotangents)]
    grads = list(stage.weight_gradients(operands._replace(cotangents=others)))
    data = jnp.concatenate([dy.data for dy in narrow.values()])
    joined = dataclasses.replace(narrow[min(narrow)], data=data, scale_inv=jnp.float32(1))
    rest = DenseGemms(stage.quantizer, stage.dtype).pending("wgrad", x, joined, jnp.float32).run()
    for p, dy in narrow.items():
        part, rest = jnp.split(rest, [len(dy.data)], 1)
        part = (part * dy.scale_inv).astype(stage.dtype)
        grads[p] = grads[p]._replace(kernel=part.T if stage.projections[p].transposed else part)
    return grads


def _weight_gradients(
    device: Device, plan: DensePlanner, s: int, stage: Stage, operands: WgradOperands
) -> tuple[Weights[Array | None], ...]:
    tokens, (depth, features) = at("in", plan.tokens), plan.widths[s]

    def total(p: int, w: Weights[Array | None]) -> Weights[Array | None]:
        dims, kernel = [depth, features[p]][:: -1 if stage.projections[p].transposed else 1], None
        if w.kernel is not None:
            labels = at("in", dims), at(f"dw{s}.{p}", dims)
            kernel = added_up(device, w.kernel, device.axes(tokens), *labels)
        return Weights(kernel, device.sum(w.bias, tokens) if features[p] == HIDDEN else w.bias)

    return tuple(total(*each) for each in enumerate(_narrow_together(stage, operands)))


def _backward(
    device: Device,
    norm: Normalized | None,
    x: Input | None,
    hidden: tuple[Rows, ...],
    kernels: tuple[tuple[Operand | None, ...], ...],
    cotangents: tuple[Cotangent | None, ...],
    addend: Rows | None,
    skipped: Rows | None,
    *,
    stages: Stages,
    joint: ActivationPrologue | None,
    plan: DensePlanner,
    needs: tuple[GradsNeeded, ...],
    dtype: DTypeLike,
) -> Gradients:
    """The first stage's input gets `addend`. With a `norm`, that one's input gets `skipped`."""
    first, features = stages[0], plan.widths[0][1]
    axes = device.axes(at("in", features))
    once = tuple(
        _counted_once(device, *pair, axes) for pair in zip(kernels[0], features, strict=True)
    )
    saved = [Residuals(_by_tokens(device, plan, first, x), once, (None,) * len(once), None, None)]
    if joint:
        source = joint.source(hidden, stages[1].dtype) if hidden else None
        again = source if needs[1].weights[0].kernel else None
        saved.append(Residuals(again, kernels[1], (None,), None, None))
    requests = stages[-1].grad_requests(saved[-1], needs[-1], range(len(cotangents)))
    outgoing: PyTree = [
        ([_cast_cotangent(device, plan, stages[-1], dy, requests[p])], (p,))
        for p, dy in enumerate(cotangents)
        if dy is not None
    ]
    wgrads = []
    if joint:
        of_hidden = first.projections[joint.reads[0]].out_dtype
        product, later, _ = stages[1].backward(saved[1], needs[1], outgoing, None, of_hidden)
        outgoing = []
        if source and isinstance(product, PendingProduct):
            wanted = first.grad_requests(saved[0], needs[0], joint.reads)
            pending, later = joints.backward(source, product, (first, stages[1]), wanted, later)
            outgoing = [(pending, joint.reads)]
        wgrads.append(later)
    added = (None, first.dtype) if axes else (addend, dtype)
    share, later, _ = first.backward(saved[0], needs[0], outgoing, *added)
    wgrads.insert(0, later)

    dx, dgamma, dbeta, dims = (
        None if share is None else computed([share])[0],
        None,
        None,
        plan.tokens,
    )
    if dx is not None and axes:
        dx = added_up(device, dx, axes, at("in", [*dims, WIDTH]), at("x", [*dims, WIDTH]))
        dx = with_epilogue(dx.astype(dtype), None, addend, dtype)
    if norm and dx is not None:
        split = {name: device.axes([f"{name}@x"]) for name in (*dims, WIDTH)}
        dx, dgamma, dbeta = backward_local(Device(split, backend=device.backend), norm, dx, skipped)
    weights = tuple(_weight_gradients(device, plan, s, stages[s], w) for s, w in enumerate(wgrads))
    return Gradients(dx, dgamma, dbeta, weights, tuple(wgrads[-1].gates))


FORWARD = chain_op(MATMUL, _forward, _forward_names)
BACKWARD = chain_op(MATMUL, _backward, _backward_names)
