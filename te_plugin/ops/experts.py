"""`grouped_dense`: the projection of a mixture of experts, and its gradients."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from te_plugin.errors import UsageError
from te_plugin.numerics.quantized import Wanted
from te_plugin.numerics.scaled_tensor import ScaledTensor, block_values, rule_of, tensor_scale
from te_plugin.numerics.sources import Plain
from te_plugin.ops.caster import Caster, salt_of
from te_plugin.ops.delayed import Place
from te_plugin.ops.dispatch import float_array
from te_plugin.ops.grouped import grouped_matmul
from te_plugin.ops.linear import check_bias, gemm_backend, recipe_for_op
from te_plugin.ops.markers import reverse_only
from te_plugin.ops.matmul import as_dot_result
from te_plugin.recipe import Recipe
from te_plugin.sharding import meshes


class Groups(NamedTuple):
    starts: jax.Array
    ends: jax.Array

    @classmethod
    def of(cls, sizes: jax.Array, rows: int) -> "Groups":
        """Negative sizes count as 0, and groups stop at the last row, so no kernel leaves it."""
        ends = jnp.minimum(jnp.cumsum(jnp.clip(sizes.astype(jnp.int32), 0, rows)), rows)
        return cls(jnp.pad(ends[:-1], (1, 0)), ends)

    def source(self, x: jax.Array) -> Plain:
        return Plain(x, jnp.arange(x.shape[0]) < self.ends[-1])

    def aligned(self, length: int) -> "Groups":
        """Each group made a whole number of blocks long."""
        ends = jnp.cumsum(-((self.starts - self.ends) // length) * length)
        return Groups(jnp.pad(ends[:-1], (1, 0)), ends)

    def aligned_source(self, x: jax.Array, length: int) -> Plain:
        """x in the groups of `aligned`, so that no block holds two experts' rows."""
        moved = self.aligned(length)
        place = jnp.arange((x.shape[0] // length + self.ends.size) * length)
        group = jnp.searchsorted(moved.ends[:-1], place, "right", method="compare_all")
        row = place + (self.starts - moved.starts)[group]
        return Plain(x.at[row].get(mode="fill", fill_value=0), row < self.ends[group])


def _factor(operand: jax.Array | ScaledTensor) -> tuple[jax.Array, Any]:
    """An array for the grouped GEMM, in the shape of the original, and the scale that it lacks."""
    if not isinstance(operand, ScaledTensor):
        return operand, 1.0
    values, rule = operand.data, rule_of(operand)
    if rule.blocks:
        values = block_values(operand).reshape(values.shape)
        values = values.astype(jnp.bfloat16) if rule.fits_bfloat16 else values
    return jnp.moveaxis(values, 0, -1) if operand.columnwise else values, tensor_scale(operand)


@dataclasses.dataclass(frozen=True)
class Experts:
    """x[tokens, K] by kernel[experts, K, N]. All three GEMMs write `dtype`, as stock's do."""

    place: Place
    caster: Caster
    dtype: DTypeLike

    def __call__(self, x: jax.Array, kernel: jax.Array, sizes: jax.Array, layer: Any = 0) -> Any:
        # Blocks along K must not run from one expert's matrix into the next.
        if extra := -x.shape[1] % self._block_length:
            x, kernel = (
                jnp.pad(x, [(0, 0), (0, extra)]),
                jnp.pad(kernel, [(0, 0), (0, extra), (0, 0)]),
            )
        placed = dataclasses.replace(self, caster=self.caster.splitting([x, sizes], [kernel]))
        axes = meshes.varying_axes(x, kernel, sizes)
        x, kernel = reverse_only((meshes.vary(x, axes), meshes.vary(kernel, axes)))
        groups = Groups.of(sizes, x.shape[0])
        return _run(placed, (x.dtype, kernel.dtype), x, kernel, groups, jnp.asarray(layer))

    @property
    def _block_length(self) -> int:
        return max((rule.block_length for rule in self.caster.recipe.casts or ()), default=1)

    def _cast(self, source: Plain, operand: str, wanted: Wanted, layer: Any, salt: Any) -> Any:
        return self.caster(source, operand, [(wanted, [(self.place, layer)])], salt)[0]

    def by_rows(self, x: Any, operand: str, groups: Groups, layer: Any, salt: Any = None) -> Any:
        """x as the GEMM along its width takes it, and as the GEMM along its rows does."""
        casts, length = self.caster.recipe.casts, self._block_length
        if casts is None:
            return (x.astype(self.dtype),) * 2
        blocked = getattr(casts, operand).blocks is not None
        done = self._cast(
            groups.source(x), operand, Wanted(True, blocked and length == 1), layer, salt
        )
        if length == 1:
            return done.rowwise, done.columnwise or done.rowwise
        moved = groups.aligned_source(x, length)
        return done.rowwise, self._cast(moved, operand, Wanted(False, True), layer, salt).columnwise

    def weights(self, kernel: jax.Array, layer: Any) -> Any:
        """The kernel for the forward GEMM, and for the input's gradient."""
        casts = self.caster.recipe.casts
        if casts is None:
            return (kernel.astype(self.dtype),) * 2
        # On a mesh, one layout stands for both where it can, and so is gathered once.
        once = casts.kernel.symmetric and (
            bool(casts.kernel.blocks) or meshes.spans_devices(kernel)
        )
        done = self._cast(Plain(kernel), "kernel", Wanted(True, not once), layer, None)
        return done.columnwise or done.rowwise, done.rowwise

    def gemm(self, which: str, lhs: Any, rhs: Any, groups: Groups) -> jax.Array:
        (a, a_scale), (b, b_scale) = _factor(lhs), _factor(rhs)
        turned = which == "fprop" and b.dtype.itemsize == 1 and rhs.columnwise
        if which == "wgrad" and self._block_length > 1:
            groups = groups.aligned(self._block_length)
        return grouped_matmul(
            self.caster.backend,
            a,
            rhs.data if turned else b,
            *groups,
            jnp.asarray(a_scale * b_scale, jnp.float32),
            which=which,
            turned=turned,
            out_dtype=self.dtype,
            fast_accumulation=getattr(self.caster.recipe.fast_accumulation, which),
            caller=self.caster.caller_of(which),
        )


def _forward(experts: Experts, _: Any, x: Any, kernel: Any, groups: Groups, layer: Any) -> Any:
    (lhs, kept_x), (rhs, kept_kernel) = (
        experts.by_rows(x, "input", groups, layer),
        experts.weights(kernel, layer),
    )
    y = as_dot_result(experts.gemm("fprop", lhs, rhs, groups))
    return y, (kept_x, kept_kernel, groups, layer, salt_of([lhs, rhs]))


def _backward(experts: Experts, dtypes: Any, saved: Any, dy: jax.Array) -> tuple[Any, ...]:
    x, kernel, groups, layer, salt = saved
    by_width, by_rows = experts.by_rows(dy, "grad", groups, layer, salt)
    dx = experts.gemm("dgrad", by_width, kernel, groups)
    return (
        dx.astype(dtypes[0]),
        experts.gemm("wgrad", x, by_rows, groups).astype(dtypes[1]),
        None,
        None,
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _run(experts: Experts, dtypes: Any, x: Any, kernel: Any, groups: Groups, layer: Any) -> Any:
    return _forward(experts, dtypes, x, kernel, groups, layer)[0]


_run.defvjp(_forward, _backward)


def grouped_dense(
    x: jax.Array,
    kernel: jax.Array,
    group_sizes: jax.Array,
    bias: jax.Array | None = None,
    recipe: Recipe | str = "Float8CurrentScaling",
    *,
    name: str | None = None,
    backend: str = "auto",
) -> jax.Array:
    """As `jax.lax.ragged_dot`: each run of `group_sizes[g]` rows of x by kernel[g], plus bias[g].

    x is [tokens, K], and kernel [experts, K, N]. Rows past the last group may hold anything, and
    give zeros. "BF16" quantizes nothing. `name` is as in `dense`.
    """
    x, kernel, sizes = float_array(x, "x"), float_array(kernel, "kernel"), jnp.asarray(group_sizes)
    if x.ndim != 2 or kernel.ndim != 3 or x.shape[1] != kernel.shape[1] or not kernel.shape[0]:
        raise UsageError(
            f"x is {x.shape}, and kernel {kernel.shape}. Pass [tokens, K] and [experts, K, N], "
            "with at least one expert."
        )
    if sizes.shape != kernel.shape[:1] or not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise UsageError(
            f"group_sizes is {sizes.dtype}{list(sizes.shape)}. Pass {kernel.shape[0]} integers, "
            "one for each expert."
        )
    check_bias(bias, kernel.shape[::2])
    recipe = recipe_for_op(recipe, name)
    chosen = gemm_backend(recipe.name, recipe.casts or (), backend, x, op="grouped_gemm")
    experts = Experts(Place(None, name or ""), Caster(recipe, chosen), x.dtype)

    def project(x: jax.Array, kernel: jax.Array, sizes: jax.Array, bias: Any) -> jax.Array:
        y = experts(x, kernel, sizes)
        if bias is None:
            return y
        (starts, ends), row = Groups.of(sizes, x.shape[0]), jnp.arange(x.shape[0])[:, None]
        # A product, because the gradient of a gather adds in no fixed order on GPUs.
        member = ((row >= starts[None]) & (row < ends[None])).astype(jnp.float32)
        added = jnp.matmul(member, bias.astype(jnp.float32), precision=lax.Precision.HIGHEST)
        return jnp.where(row < ends[-1], y + added.astype(y.dtype), 0)

    def spec() -> Any:
        return meshes.as_spec(meshes.axes_by_dim(jax.typeof(x).sharding.spec, 2)[:1])

    return meshes.with_auto_axes(project, (x, kernel, sizes, bias), spec)
