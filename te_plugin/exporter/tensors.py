"""Computes the exported tensors, one matrix or one layer's experts at a time."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType
from jaxtyping import Array, PyTree

from te_plugin.errors import UsageError
from te_plugin.exporter.names import Index, Parameter
from te_plugin.exporter.pieces import Piece
from te_plugin.exporter.schemes import scheme_of
from te_plugin.exporter.tracks import Move, replayed
from te_plugin.exporter.uses import KernelCast
from te_plugin.ops.cast.op import cast as cast_op
from te_plugin.ops.cast.types import CastRequest, ScaleInputs
from te_plugin.quant.formats import WHOLE, Cast
from te_plugin.quant.sources import Plain
from te_plugin.runtime.resolver import PLAIN_JAX


def _gathered(x: Array) -> Array:
    on_a_mesh = not jax.sharding.get_abstract_mesh().empty
    return lax.with_sharding_constraint(x, jax.P()) if on_a_mesh else x


@functools.partial(jax.jit, static_argnames="moves")
def _part(x: Array, indices: Sequence[Array], moves: tuple[Move, ...]) -> Array:
    # NumPy's view of the parameter itself would stay in the host's memory for as long as that does.
    return _gathered(jnp.copy(replayed(x, moves, indices)))


@functools.partial(jax.jit, static_argnames=("moves", "rule", "transposed"))
def _cast(
    x: Array,
    indices: Sequence[Array],
    stored: Array | None,
    moves: tuple[Move, ...],
    rule: Cast,
    transposed: bool,
) -> tuple[Array, Array]:
    """The layout that the forward GEMM reads: [N, K], or experts' [N, E, K], and its scales."""
    source, wanted = Plain(replayed(x, moves, indices)), CastRequest(transposed, not transposed)
    (done,) = cast_op(PLAIN_JAX, source, (ScaleInputs(stored),), rule=rule, wanted=(wanted,))
    tensor = done.rowwise or done.columnwise
    assert tensor is not None
    return _gathered(tensor.data), _gathered(tensor.scale_inv)


@contextlib.contextmanager
def _on_its_devices(x: Array) -> Iterator[Array]:
    """Whether XLA splits a tensor decides its scale, so it keeps its sharding, as in a chain."""
    sharding = getattr(x, "sharding", None)
    if not isinstance(sharding, jax.NamedSharding):
        with jax.set_mesh(None):
            yield jnp.asarray(x)
        return
    devices, names = sharding.mesh.devices, sharding.mesh.axis_names
    mesh = jax.sharding.Mesh(devices, names, axis_types=(AxisType.Auto,) * len(names))
    shards, same = [each.data for each in x.addressable_shards], sharding.update(mesh=mesh)
    with jax.set_mesh(mesh):
        yield jax.make_array_from_single_device_arrays(x.shape, same, shards, dtype=x.dtype)


def unquantized(parameter: Parameter, index: Index) -> np.ndarray:
    axes, x = parameter.axes, parameter.array
    picked = dict(zip(axes.stack, index, strict=True))
    if isinstance(x, np.ndarray):
        cuts = (
            slice(picked[a], picked[a] + 1) if a in picked else slice(None) for a in range(x.ndim)
        )
        part = x[(*cuts, ...)]
    else:
        with _on_its_devices(x) as placed:
            part = np.asarray(_part(placed, index, tuple(Move("pick", axis) for axis in picked)))
    if not (parameter.is_projection or (axes.rows and not axes.columns)):
        return part.squeeze(axes.stack)
    order = (*axes.rows, *axes.columns)
    return np.moveaxis(part, order, range(len(order))).reshape(
        parameter.matrix if axes.columns else -1
    )


def stored_scales(scales: PyTree, cast: KernelCast) -> np.ndarray | None:
    """Those of delayed scaling, for each layer of the stack. A scale of 0 means the current one."""
    weight = cast.weight
    if not cast.rule.history:
        return None
    if scales is None:
        return np.zeros(weight.stack, np.float32)
    repair = "Give te.export the state that te.with_scales returned for this model and config."
    try:
        entry = scales[weight.name or "default"][weight.path or "."]["kernel"]
        found = np.asarray(entry["scale"], np.float32)
    except (KeyError, TypeError, IndexError):
        if weight.optional and isinstance(scales, Mapping):
            return np.zeros(weight.stack, np.float32)
        raise UsageError(f"The scales have no entry for {weight.path!r}. {repair}") from None
    if found.shape != weight.stack:
        raise UsageError(f"The scales of {weight.path!r} have another shape. {repair}")
    return found


class Quantized:
    """One parameter's matrices. A cast is kept until a matrix needs none of it."""

    def __init__(self, parameter: Parameter, scales: PyTree) -> None:
        self._parameter, self._scales = parameter, scales
        self._done: dict[tuple[int, Index], tuple[np.ndarray, np.ndarray]] = {}

    @functools.cached_property
    def _array(self) -> Array:
        x = self._parameter.array
        return jnp.asarray(x) if isinstance(x, np.ndarray) else x

    def _run(self, piece: Piece) -> tuple[np.ndarray, np.ndarray]:
        """The bytes as [N, E, K], and a scale for each block of that."""
        cast, track = piece.cast, piece.cast.track
        stored = stored_scales(self._scales, cast)
        if stored is not None:
            steps = [i for pick, i in zip(track.picks, piece.picks, strict=True) if pick.by_a_scan]
            stored = stored[tuple(steps[len(steps) - stored.ndim :])]
        with _on_its_devices(self._array) as x:
            done = _cast(x, piece.picks, stored, track.moves, cast.rule, cast.transposed)
        data, scale = map(np.asarray, done)
        data = data.reshape(len(data), -1, data.shape[-1])
        if scale.dtype == np.float32:
            # The model that loads the weight multiplies it again.
            scale = scale / np.float32(track.factor)
        if not cast.rule.blocks or cast.rule.blocks.length == WHOLE:
            return data, np.broadcast_to(scale.reshape(-1, 1, 1), (*data.shape[:2], 1))
        return data, scale.reshape(len(scale), data.shape[1], -1)

    def matrix(self, pieces: Sequence[Piece]) -> tuple[np.ndarray, np.ndarray]:
        """Its bytes and its scales."""
        wanted = {(id(piece.cast), piece.picks): piece for piece in pieces}
        self._done = {key: done for key, done in self._done.items() if key in wanted}
        self._done |= {key: self._run(p) for key, p in wanted.items() if key not in self._done}
        (height, width), scheme = self._parameter.matrix, scheme_of(pieces[0].cast)
        down, across = scheme.rows, scheme.columns or width
        data, scale = next(iter(self._done.values()))
        matrix = np.empty((height, width), np.uint8)
        scales = np.empty((-(-height // down), -(-width // across)), scale.dtype)
        for piece in pieces:
            data, scale = self._done[id(piece.cast), piece.picks]
            own = data.view(np.uint8)[: len(piece.rows), piece.expert, :width]
            in_order = np.array_equal(piece.columns, np.arange(width))
            matrix[piece.rows] = own if in_order else own[:, np.argsort(piece.columns)]
            rows, columns = piece.rows[::down] // down, piece.columns[::across] // across
            scales[np.ix_(rows, columns)] = scale[: len(rows), piece.expert, : len(columns)]
        return matrix.view(data.dtype), scales
