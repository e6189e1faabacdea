"""Delayed-scaling state in a Flax collection, whose gradient is the next state.

The forward and the backward half of a call each run under `with_scales`, inside a custom_vjp.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.extend.core import Jaxpr
from jax.interpreters.ad import zeros_like_aval
from jaxtyping import PyTree

from te_plugin.config import Settings
from te_plugin.errors import UsageError
from te_plugin.flax import gradient_state
from te_plugin.flax.gradient_state import State
from te_plugin.frontends import linen
from te_plugin.recipe import Cast
from te_plugin.runtime import control_flow
from te_plugin.runtime.markers import reverse_only
from te_plugin.runtime.residuals import ResidualPacker
from te_plugin.runtime.tracing import trace
from te_plugin.step.scales import Scales, with_scales

COLLECTION = "fp8_metas"
# Flax's TrainState replaces this collection by its gradient.
OVERWRITTEN = "_overwrite_with_gradient"

# How Transformer Engine names each weight's variables. Its fused MLP numbers the gradients in the
# order that the backward pass meets them.
_WEIGHTS = {
    "kernel": {"input": "x", "kernel": "kernel", "grad": "grad"},
    "wi_kernel": {"input": "x_0", "kernel": "kernel_0", "grad": "grad_1"},
    "wo_kernel": {"input": "x_1", "kernel": "kernel_1", "grad": "grad_0"},
}
# A call that is differentiated again, by more of its inputs, may save twice as much, and this more.
_SPARE_RESIDUALS = 32

Arrays = Sequence[jax.Array]
# None stands for a constant that is not differentiated.
_Varied = Sequence[jax.Array | None]
# The pull-back, and the states before and after the forward half.
_Residuals = tuple[Callable[..., tuple[_Varied]], dict[str, State], dict[str, State]]
T = TypeVar("T")


def _delayed_casts(settings: Settings, path: str) -> dict[str, Cast]:
    casts = settings.recipe_for(path).casts
    pairs = zip(casts._fields, casts, strict=True) if casts else ()
    return {operand: cast for operand, cast in pairs if cast.history}


def _fresh(cast: Cast) -> dict[str, jax.Array]:
    assert cast.history is not None
    return {
        "scale": jnp.ones((1,), jnp.float32),
        "amax_history": jnp.zeros((cast.history.length,), jnp.float32),
    }


def _name(operand: str, weight: str, field: str) -> str:
    return f"{_WEIGHTS[weight][operand]}_{field}"


def declare(module: nn.Module, collection: str, settings: Settings, path: str, weight: str) -> None:
    """Adds the variables for one weight of the module, if its recipe keeps scales."""
    if not module.is_mutable_collection(collection):
        return
    for operand, cast in _delayed_casts(settings, path).items():
        for field, value in _fresh(cast).items():
            module.put_variable(collection, _name(operand, weight, field), value)


def declare_for_weights(module: nn.Module, settings: Settings) -> None:
    for keys, path in linen.parameter_paths(module.variables, module.path).items():
        if keys[:-1] == module.path and keys[-1] in _WEIGHTS:
            declare(module, COLLECTION, settings, path, keys[-1])


def state_of(stored: Mapping[str, jax.Array], settings: Settings, path: str, weight: str) -> State:
    """One weight's state, from its module's variables.

    An adapter, or a stock layer inside one of ours, has none. Its state is fresh at every step.
    """
    state: State = {}
    for operand, cast in _delayed_casts(settings, path).items():
        state[operand] = _fresh(cast)
        for field, fresh in state[operand].items() if stored and weight in _WEIGHTS else ():
            value = stored.get(name := _name(operand, weight, field))
            found = "missing" if value is None else f"{value.dtype}{list(value.shape)}"
            if found != (needed := f"{fresh.dtype}{list(fresh.shape)}"):
                raise UsageError(
                    f"The variable {name} of the layer {path!r} is {found}, and the recipe needs "
                    f"{needed}. Call init under the same recipe, and keep that collection as it is."
                )
            state[operand][field] = value  # type: ignore[assignment]
    return state


def states_of_weights(module: nn.Module, settings: Settings) -> dict[str, State]:
    """The state of each weight by its path. It is empty if the module has no such collection."""
    variables, states = module.variables, {}
    if not settings.stateful or not jax.tree.leaves(variables.get(COLLECTION)):
        return {}
    for keys, path in linen.parameter_paths(variables, module.path).items():
        *owners, leaf = keys[len(module.path) :]
        if leaf.endswith("kernel"):
            stored = functools.reduce(
                lambda at, key: at.get(key, {}), owners, variables[COLLECTION]
            )
            states[path] = state_of(stored, settings, path, leaf)
    return states


def _is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _with_grads_of(source: dict[str, State], others: dict[str, State]) -> dict[str, State]:
    """The gradients' entries from `source`, and the inputs' and kernels' from `others`."""
    return {
        path: {role: (source if role == "grad" else others)[path][role] for role in state}
        for path, state in others.items()
    }


def _with_state_as_gradient(
    settings: Settings, jaxpr: Jaxpr
) -> Callable[[dict[str, State], Arrays], Arrays]:
    """`(states, constants) -> outputs` for a program that has only constants as inputs."""
    name, packer = settings.name or "default", ResidualPacker()
    floats = [i for i, var in enumerate(jaxpr.outvars) if _is_float(var.aval)]

    def as_scales(states: dict[str, State]) -> Scales:
        read = (gradient_state.read(_delayed_casts(settings, p), s) for p, s in states.items())
        return {name: dict(zip((path or "." for path in states), read, strict=True))}

    def by_path(scales: Scales, paths: Iterable[str]) -> dict[str, State]:
        return {path: scales[name][path or "."] for path in paths}

    @jax.custom_vjp
    def call(states: dict[str, State], constants: Arrays) -> Arrays:
        return with_scales(lambda: jax.core.eval_jaxpr(jaxpr, constants))(as_scales(states))[0]

    def forward(
        states: PyTree[CustomVJPPrimal], constants: Sequence[CustomVJPPrimal]
    ) -> tuple[Arrays, list[jax.Array]]:
        def outputs(varied: _Varied) -> tuple[Arrays, Arrays]:
            given = [c.value if x is None else x for c, x in zip(constants, varied, strict=True)]
            results = jax.core.eval_jaxpr(jaxpr, given)
            return [results[i] for i in floats], results

        varied = [c.value if c.perturbed and _is_float(c.value) else None for c in constants]
        half = with_scales(lambda: jax.vjp(outputs, varied, has_aux=True)[1:])
        before = as_scales(jax.tree.map(lambda s: s.value, states))
        (pull_back, results), after = half(before)
        saved: _Residuals = pull_back, by_path(before, states), by_path(after, states)
        frozen = any(_is_float(c.value) and not c.perturbed for c in constants)
        spare = (_SPARE_RESIDUALS + len(jax.tree.leaves(pull_back))) * frozen
        inputs = jax.tree.map(lambda primal: primal.value, (states, constants))
        return results, packer.pack(inputs, saved, spare)

    def backward(
        packed: list[jax.Array], cotangents: Sequence[jax.Array | SymbolicZero]
    ) -> tuple[dict[str, State], _Varied]:
        pull_back, before, after = packer.unpack(packed)
        given = [cotangents[i] for i in floats]
        given = [zeros_like_aval(ct.aval) if isinstance(ct, SymbolicZero) else ct for ct in given]
        half = with_scales(lambda: pull_back(given)[0])
        # What is cast again needs the scale that it had, and is in its history already.
        states = _with_grads_of(after, before)
        grads, scales = half({name: {path or ".": state for path, state in states.items()}})
        following = {
            path: gradient_state.written(_delayed_casts(settings, path), state)
            for path, state in _with_grads_of(by_path(scales, states), after).items()
        }
        return following, grads

    call.defvjp(forward, backward, symbolic_zeros=True)
    return call


def run(settings: Settings, states: dict[str, State], swapped: Callable[[], T]) -> T:
    """`swapped()` with its scales from `states`. With none, `te.with_scales` may give them."""
    if not jax.tree.leaves(states):
        return swapped()
    traced = trace(swapped)
    jaxpr, constants = control_flow.parts(traced.jaxpr)
    call = _with_state_as_gradient(settings, jaxpr)
    return traced.rebuild(call(*reverse_only((states, list(constants)))))
