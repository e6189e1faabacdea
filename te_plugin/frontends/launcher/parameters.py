"""Finds and names the weights of a function whose author never said which they are."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import traverse_util
from flax.core import meta
from jax.tree_util import FlattenedIndexKey, GetAttrKey, KeyPath
from jaxtyping import Array, PyTree

from te_plugin.ir.weights import STANDARD_LEAVES, key_names, layer_paths
from te_plugin.passes.frozen import Candidate
from te_plugin.runtime.nnx_types import is_nnx, is_nnx_object
from te_plugin.runtime.tracing import is_array

_WEIGHT_NAMES = (*STANDARD_LEAVES, "bias", "embedding")
# A weight may be computed from codes and masks.
_KINDS = jnp.floating, jnp.integer, jnp.bool
_HOLDER_NAMES = ("params", "parameters", "weights")
# The keys under which Linen and `nnx.jit` keep a model's tree.
_ROOTS = ("params", "__state__")
# How many functions deep the closures are searched.
_DEPTH = 3


class Holder(NamedTuple):
    """An argument, or a variable that the function closes over."""

    name: str
    tree: PyTree
    differentiated: bool = False


class Weights(NamedTuple):
    """The parameters' paths, and the arrays that may be frozen weights, by their ids.

    `arrays` keeps those ids from going to other arrays, if the function drops its own.
    """

    paths: dict[int, str]
    candidates: dict[int, Candidate]
    arrays: list[Array]


class _Leaf(NamedTuple):
    """`is_parameter` is None unless a box around the array says what it is."""

    keys: tuple[str, ...]
    array: Array
    is_parameter: bool | None


def _bare(keys: KeyPath) -> tuple[str, ...]:
    """Without a key that leads into a wrapper, such as a named array."""
    wrapped = keys[-1:] in ((FlattenedIndexKey(0),), (GetAttrKey("array"),))
    return key_names(keys[:-1] if wrapped else keys)


def _named(keys: KeyPath) -> tuple[str, ...]:
    """Without Linen's collection too."""
    names = _bare(keys)
    return names[1:] if names[:1] == ("params",) else names


def _leaves(tree: PyTree, named: Callable[[KeyPath], tuple[str, ...]] = _named) -> Iterator[_Leaf]:
    def is_box(leaf: object) -> bool:
        return isinstance(leaf, meta.AxisMetadata) or is_nnx(leaf, "Variable")

    if is_nnx_object(tree):
        from flax import nnx

        tree = nnx.state(tree, graph=True) if not is_box(tree) else tree
    for keys, box in jax.tree.leaves_with_path(tree, is_box):
        declared = is_nnx(box, "Param") if is_nnx(box, "Variable") else None
        for array in jax.tree.leaves(box):
            if is_array(array) and any(jnp.issubdtype(array.dtype, kind) for kind in _KINDS):
                yield _Leaf(named(keys), array, declared)


def arguments(
    fn: Callable[..., PyTree],
    args: Sequence[PyTree],
    kwargs: Mapping[str, PyTree],
    differentiated: Collection[int],
) -> list[Holder]:
    names = [f"argument_{i}" for i in range(len(args))]
    with contextlib.suppress(ValueError, TypeError):
        parameters = inspect.signature(fn, follow_wrapped=False).parameters.values()
        for i, each in enumerate(list(parameters)[: len(args)]):
            if each.kind <= each.POSITIONAL_OR_KEYWORD:
                names[i] = each.name
    positional = [Holder(names[i], arg, i in differentiated) for i, arg in enumerate(args)]
    return positional + [Holder(*item) for item in kwargs.items()]


def closed_over(fn: object, depth: int = _DEPTH) -> Iterator[Holder]:
    held: dict[str, object] = {}
    if isinstance(fn, functools.partial):
        bound = arguments(fn.func, fn.args, fn.keywords, ())
        held = {"": fn.func, **{each.name: each.tree for each in bound}}
    elif inspect.ismethod(fn):
        held = {"": fn.__func__, "self": fn.__self__}
    elif inspect.isfunction(fn):
        # A cell is empty until its variable is first set.
        with contextlib.suppress(ValueError):
            variables = inspect.getclosurevars(fn)
            held = {**variables.globals, **variables.nonlocals}
    elif hasattr(fn, "__wrapped__"):
        held = {"": fn.__wrapped__}
    for name, value in held.items():
        yield Holder(name, value)
        if depth and callable(value):
            yield from closed_over(value, depth - 1)


def _collections(holder: Holder) -> list[Holder]:
    """In a tree with a member `params`, as Linen's variables are, that alone holds parameters."""
    tree = holder.tree
    params = tree.get("params") if isinstance(tree, Mapping) else getattr(tree, "params", None)
    if not holder.differentiated or params is None or is_nnx_object(tree):
        return [holder]
    return [holder._replace(tree=params), Holder(f"{holder.name}_rest", tree)]


def _by_variable_path(holder: Holder, owners: Sequence[Holder]) -> Holder:
    """Keras passes bare lists of arrays, in the order of a model's variables, which have paths."""
    if not isinstance(holder.tree, list | tuple) or not all(map(is_array, holder.tree)):
        return holder
    keras, shapes = sys.modules.get("keras"), [array.shape for array in holder.tree]
    layer: Any = getattr(keras, "Layer", ())
    for model in (each.tree for each in owners if isinstance(each.tree, layer)):
        for variables in model.trainable_variables, model.non_trainable_variables:
            paths = [tuple(each.path.split("/")) for each in variables]
            if [tuple(each.shape) for each in variables] == shapes and len({*paths}) == len(paths):
                named = zip(paths, holder.tree, strict=True)
                return holder._replace(tree=traverse_util.unflatten_dict(dict(named)))
    return holder


def trained_arrays(holders: Sequence[Holder]) -> list[Array]:
    arrays = (leaf.array for each in holders if each.differentiated for leaf in _leaves(each.tree))
    return [array for array in arrays if jnp.issubdtype(array.dtype, jnp.floating)]


def weights_of(holders: Sequence[Holder]) -> Weights:
    """A differentiated tree holds parameters, and so does any NNX Param.

    A bare array beside those may be the input. Paths have their holder's name in front only
    where they would clash without it.
    """
    holders = [part for each in holders for part in _collections(_by_variable_path(each, holders))]
    trained = [each for each in holders if each.differentiated]
    trained = [each for each in trained if not is_array(each.tree)] or trained[:1]
    parameters, candidates, taken = dict[int, str](), dict[int, Candidate](), set[str]()
    arrays: list[Array] = []
    for holder in (*trained, *holders):
        leaves: list[_Leaf] = []
        # A variable may hold anything, such as a dict whose keys cannot be sorted.
        with contextlib.suppress(ValueError, TypeError):
            leaves = [leaf for leaf in _leaves(holder.tree) if leaf.is_parameter is not False]
        known = parameters.keys() | candidates.keys()
        leaves = [leaf for leaf in leaves if id(leaf.array) not in known]
        paths = layer_paths([leaf.keys for leaf in leaves])
        if "" in paths or not taken.isdisjoint(paths):
            paths = ["/".join(filter(None, (holder.name, path))) for path in paths]
        taken.update(paths)
        arrays += [leaf.array for leaf in leaves]
        for leaf, path in zip(leaves, paths, strict=True):
            if leaf.is_parameter or any(holder is each for each in trained):
                parameters[id(leaf.array)] = path
            else:
                usual = bool(leaf.keys) and leaf.keys[-1] in _WEIGHT_NAMES
                candidates[id(leaf.array)] = Candidate(path, holder.name, usual)
    return Weights(parameters, candidates, arrays)


def candidates_of(holders: Sequence[Holder]) -> tuple[dict[int, Candidate], set[str]]:
    """Where nothing is differentiated: all the arrays by their ids, and the likeliest holders.

    Those are named as parameters are, or hold NNX Params. What is under a key `params`, as in a
    train state, is a holder of its own, and has the paths that it would have in a gradient.
    """
    parts, seen = dict[tuple[str, ...], list[_Leaf]](), set[int]()
    for holder in (_by_variable_path(each, holders) for each in holders):
        with contextlib.suppress(ValueError, TypeError):
            for leaf in _leaves(holder.tree, _bare):
                if leaf.is_parameter is not False and id(leaf.array) not in seen:
                    seen.add(id(leaf.array))
                    cut = max((i for i, key in enumerate(leaf.keys, 1) if key in _ROOTS), default=0)
                    own = parts.setdefault((holder.name, *leaf.keys[:cut]), [])
                    own.append(leaf._replace(keys=leaf.keys[cut:]))
    candidates, declared, taken = dict[int, Candidate](), set[str](), set[str]()
    for place, leaves in parts.items():
        name, paths = "/".join(place), layer_paths([leaf.keys for leaf in leaves])
        if "" in paths or not taken.isdisjoint(paths):
            paths = ["/".join(filter(None, (name, path))) for path in paths]
        taken.update(paths)
        if place[-1].endswith(_HOLDER_NAMES) or any(leaf.is_parameter for leaf in leaves):
            declared.add(name)
        for leaf, path in zip(leaves, paths, strict=True):
            usual = bool(leaf.keys) and leaf.keys[-1] in _WEIGHT_NAMES
            candidates[id(leaf.array)] = Candidate(path, name, usual)
    return candidates, declared
