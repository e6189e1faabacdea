"""Delayed scaling: a pass over the whole step, which feeds scales in and carries amaxes out."""

import collections
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, jaxprs_in_params
from jaxtyping import Array, PyTree

from te_plugin.errors import UsageError
from te_plugin.fused.scale_marks import ScaleSite, read_scale_p, record_amax_p, reserve_p
from te_plugin.ops.pack.op import PACK
from te_plugin.quant import scaling
from te_plugin.runtime import control_flow, private, resolver
from te_plugin.runtime.control_flow import Program
from te_plugin.runtime.interpreter import interpret
from te_plugin.runtime.registry import REFERENCE, Call
from te_plugin.runtime.resolver import Backend
from te_plugin.runtime.tracing import PureCall, StructureChangedError, trace, trace_abstractly
from te_plugin.sharding.meshes import AxisName, manual_axes, ordered, vary
from te_plugin.sharding.shards import max_magnitude
from te_plugin.step.histories import Tracked, advance_all, copy_all
from te_plugin.step.rewrite import with_loops_rewritten

# Name, path, operand.
Key = tuple[str, str, str]
Scales = dict[str, dict[str, dict[str, dict[str, Array]]]]
# Each amax so far. They are compared by their bits, which order as magnitudes do, with NaN on top.
Amaxes = dict[Key, Array]
# It is below every amax, and stands for a layer that has not run.
NOT_RUN = np.float32(-1)

_REPAIR = "Make the state with te.init_scales, from the same step and config."


def _key(site: ScaleSite) -> Key:
    return site.weight.name or "default", site.weight.path or ".", site.operand


def _check_shared(known: ScaleSite, other: ScaleSite) -> None:
    path = other.weight.path
    if known.weight.owner != other.weight.owner:
        raise UsageError(
            f"Two swapped models in this step both have a layer {path!r}, and would share its "
            "scales. Give each its own name: te.swap(model, config, name='teacher')."
        )
    if known != other:
        raise UsageError(
            f"The layer {path!r} is used under two recipes, or both inside and outside a scan over "
            "its weights. Exempt it with a rule, or give it Float8CurrentScaling."
        )


class Sites:
    """The sites in a program and in each equation of it."""

    def __init__(self) -> None:
        # Each jaxpr is kept beside its sites, so that its id stays its own.
        self._known: dict[int, tuple[Program, dict[Key, ScaleSite]]] = {}

    @staticmethod
    def _union(groups: Iterable[Mapping[Key, ScaleSite]]) -> dict[Key, ScaleSite]:
        merged: dict[Key, ScaleSite] = {}
        for group in groups:
            for key, site in group.items():
                _check_shared(merged.setdefault(key, site), site)
        return merged

    def in_eqn(self, eqn: JaxprEqn) -> dict[Key, ScaleSite]:
        if eqn.primitive in (read_scale_p, record_amax_p, reserve_p):
            return {_key(eqn.params["site"]): eqn.params["site"]}
        return self._union(map(self.in_program, jaxprs_in_params(eqn.params)))

    def in_program(self, closed: Program) -> dict[Key, ScaleSite]:
        jaxpr = control_flow.parts(closed)[0]
        if id(jaxpr) not in self._known:
            self._known[id(jaxpr)] = jaxpr, self._union(map(self.in_eqn, jaxpr.eqns))
        return self._known[id(jaxpr)][1]


def _here(x: Array) -> Array:
    """x with the current mesh's axis types. Chains treat an Explicit mesh as an Auto one."""
    mesh, own = jax.sharding.get_abstract_mesh(), jax.typeof(x).sharding.mesh
    if mesh.empty or own.empty or own.explicit_axes == mesh.explicit_axes:
        return x
    return jax.sharding.reshard(x, jax.NamedSharding(mesh, jax.P()))


def _across_devices(amaxes: Amaxes, axes: Iterable[AxisName]) -> Amaxes:
    return max_magnitude(jax.tree.map(_here, amaxes), ordered(axes))


def _larger(a: Array, b: Array) -> Array:
    return scaling.from_bits(jnp.maximum(scaling.to_bits(a), scaling.to_bits(b)))


class _Threader:
    """Runs a program, answering its reads from `scales`, and merging its records by maximum."""

    def __init__(self, sites: Sites, scales: Mapping[Key, Array]) -> None:
        self._sites, self._scales = sites, scales

    def run(
        self, closed: Program, args: Sequence[Array], amaxes: Amaxes
    ) -> tuple[list[Array], Amaxes]:
        amaxes = dict(amaxes)
        return interpret(closed, args, functools.partial(self._equation, amaxes=amaxes)), amaxes

    def _equation(self, eqn: JaxprEqn, args: Sequence[Array], amaxes: Amaxes) -> Sequence[Array]:
        sites = self._sites.in_eqn(eqn)
        if not sites or eqn.primitive is reserve_p:
            return private.bind(eqn, args)
        if eqn.primitive is read_scale_p:
            ((key, site),) = sites.items()
            scale = _here(self._scales[key])
            return [scale.ravel()[args[0]] if site.weight.stack else scale]
        if eqn.primitive is record_amax_p:
            ((key, site),) = sites.items()
            carried, amax, layer = args
            amax, stack = vary(amax, manual_axes()), site.weight.stack
            if stack:
                amax = jnp.where(
                    jnp.arange(math.prod(stack)).reshape(stack) == _here(layer), amax, NOT_RUN
                )
            amaxes[key] = _larger(_here(amaxes[key]), amax) if key in amaxes else amax
            return [carried]
        return self._enter(eqn, args, sites, amaxes)

    def _enter(
        self, eqn: JaxprEqn, args: Sequence[Array], sites: Mapping[Key, ScaleSite], amaxes: Amaxes
    ) -> Sequence[Array]:
        bodies, name = control_flow.bodies(eqn), eqn.primitive.name
        if not bodies:
            raise UsageError(
                f"te.with_scales cannot carry amaxes out of {name}. Give the layers inside it "
                "Float8CurrentScaling with a rule."
            )
        outer_axes = manual_axes()

        def run_body(number: int, args: Sequence[Array], carried: Amaxes, _: PyTree) -> PyTree:
            axes = manual_axes()
            carried = {key: vary(amax, axes) for key, amax in carried.items()}
            outputs, carried = self.run(bodies[number].jaxpr, args, carried)
            return outputs, _across_devices(carried, axes - outer_axes)

        carried = {key: _here(amaxes[key]) for key in sites if key in amaxes}
        if name in ("scan", "while", "cond"):
            # These need the same state coming out as going in.
            for key in sites.keys() - carried.keys():
                carried[key] = vary(jnp.full(sites[key].weight.stack, NOT_RUN), outer_axes)
        outputs, carried = control_flow.emit(eqn, args, run_body, carried)
        amaxes.update(carried)
        return outputs


def threaded(
    program: Program, sites: Sites, scales: Mapping[Key, Array]
) -> tuple[list[Array], Amaxes]:
    """The outputs of a program with no inputs, and the amaxes that it recorded on any device."""
    outputs, amaxes = _Threader(sites, scales).run(program, [], {})
    return outputs, _across_devices(amaxes, manual_axes())


def _fresh(site: ScaleSite) -> dict[str, Array]:
    assert site.rule.history is not None
    return {
        "scale": jnp.zeros(site.weight.stack, jnp.float32),
        "amax_history": jnp.zeros((*site.weight.stack, site.rule.history.length), jnp.float32),
    }


def init_scales(step: Callable[..., PyTree], /, *args: PyTree, **kwargs: PyTree) -> Scales:
    """The delayed-scaling state for `step(*args, **kwargs)`, which is traced and not run.

    It is `{name: {path: {operand: {"scale": ..., "amax_history": ...}}}}`, and empty if no layer
    keeps scales. docs/recipes.md describes it.
    """
    scales: Scales = {}
    sites = Sites().in_program(trace_abstractly(step, *args, **kwargs))
    for (name, path, operand), site in sites.items():
        scales.setdefault(name, {}).setdefault(path, {})[operand] = _fresh(site)
    return scales


def _state_of(scales: PyTree, key: Key, site: ScaleSite) -> dict[str, Array] | None:
    name, path, operand = key
    try:
        stored = scales[name][path][operand]
        state = {field: jnp.asarray(stored[field]) for field in ("scale", "amax_history")}
    except (KeyError, TypeError, IndexError):
        if site.weight.optional:
            resolver.warn_once(
                f"The scales have no entry for the layer {path!r}, which the release that stored "
                f"them left alone. It runs on current scaling. To give it a history, copy its "
                "entry from a new te.init_scales state into the stored one."
            )
            return None
        raise UsageError(f"The scales have no entry {key}. {_REPAIR}") from None
    assert site.rule.history is not None
    stack = site.weight.stack
    for field, shape in (("scale", stack), ("amax_history", (*stack, site.rule.history.length))):
        if (state[field].shape, state[field].dtype) != (shape, jnp.float32):
            raise UsageError(
                f"The {field} of {key} is {state[field].dtype}{list(state[field].shape)}, and this "
                f"step needs float32{list(shape)}. {_REPAIR}"
            )
    return state


def packer(sites: Mapping[Key, ScaleSite], arrays: Iterable[Array]) -> Backend:
    wanted = REFERENCE if all(site.backend == REFERENCE for site in sites.values()) else "auto"
    return PACK.choose(wanted, Call(tuple(map(jax.typeof, arrays)))).backend


def _advanced(
    scales: PyTree, states: Mapping[Key, PyTree], sites: Mapping[Key, ScaleSite], amaxes: Amaxes
) -> Scales:
    """The next state. Entries that this step does not use are kept as they are."""
    by_rule = collections.defaultdict(list)
    for key in filter(states.__contains__, amaxes):
        by_rule[sites[key].rule.history].append(key)
    new = {
        name: {path: dict(entry) for path, entry in paths.items()} for name, paths in scales.items()
    }
    for history, keys in by_rule.items():
        assert history is not None
        tracked = [
            Tracked(
                **states[key],
                amax=amaxes[key],
                limit=scaling.largest(sites[key].rule.dtype),
            )
            for key in keys
        ]
        backend = packer(sites, (each.amax for each in tracked))
        for (name, path, operand), state in zip(
            keys, advance_all(backend, tracked, history), strict=True
        ):
            new[name][path][operand] = dict(zip(("scale", "amax_history"), state, strict=True))
    return new


def _run_with(scales: Scales, call: PureCall) -> tuple[PyTree, Scales]:
    try:
        traced = trace(lambda: call(call.state))
    except StructureChangedError as error:
        raise UsageError(
            f"te.with_scales cannot run this step: {error}. Do that outside the step."
        ) from None
    finder = Sites()
    sites = finder.in_program(traced.jaxpr)
    found = {key: _state_of(scales, key, site) for key, site in sites.items()}
    states = {key: state for key, state in found.items() if state}
    stored = [(found[key] or _fresh(site))["scale"] for key, site in sites.items()]
    copies = copy_all(packer(sites, stored), stored) if stored else []
    run = functools.partial(threaded, traced.jaxpr, finder, dict(zip(sites, copies, strict=True)))
    outputs, amaxes = with_loops_rewritten(run, traced.jaxpr)
    result, changes = traced.rebuild(outputs)
    call.write_back(changes)
    return result, _advanced(scales, states, sites, amaxes)


def with_scales(step: Callable[..., PyTree]) -> Callable[..., tuple[PyTree, Scales]]:
    """Turns `step` into `(scales, *args, **kwargs) -> (step(*args, **kwargs), new_scales)`.

    `step` holds its own grad, accumulation and optimizer. Put the result under jax.jit or nnx.jit.
    Under any recipe, its loops then cast a weight once and sum gradients in their GEMMs.
    """

    @functools.wraps(step, assigned=("__name__", "__doc__"), updated=())
    def scaled(scales: Scales, *args: PyTree, **kwargs: PyTree) -> tuple[PyTree, Scales]:
        if not isinstance(scales, Mapping):
            raise UsageError(f"The first argument must be the scales. {_REPAIR}")
        return _run_with(scales, PureCall(step, args, kwargs))

    # jax.jit would take the signature of `step` for that of `scaled`.
    del scaled.__wrapped__
    return scaled
