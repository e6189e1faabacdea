"""Recipes, as frozen data: how each operand of a projection's three GEMMs is cast."""

import dataclasses
import enum
import functools
import math
import typing
from collections.abc import Callable

from te_plugin.errors import UsageError, check_choice, suggestion
from te_plugin.quant.formats import (
    E2M1,
    E4M3,
    E5M2,
    E8M0,
    WHOLE,
    Blocks,
    Cast,
    Casts,
    Gemm,
    History,
)
from te_plugin.runtime import registry

__all__ = [
    "BF16",
    "DelayedScaling",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "Float8RowwiseScaling",
    "Format",
    "MXFP8BlockScaling",
    "NVFP4BlockScaling",
    "auto",
    "from_name",
]


class Format(enum.Enum):
    """HYBRID casts inputs and weights to E4M3 and gradients to E5M2; E4M3 casts all three."""

    E4M3 = "E4M3"
    HYBRID = "HYBRID"


# The tensor cores drop the low bits of a running sum, which shrinks a long one. A weight gradient
# suffers most, as its terms agree in sign. docs/internals.md has the measurements.
_LONGEST_FAST_SUM = {"fprop": math.inf, "dgrad": 8192, "wgrad": 1024}


class FastAccumulation(typing.NamedTuple):
    fprop: bool
    dgrad: bool
    wgrad: bool

    def holds_for(self, gemm: Gemm, depth: int) -> bool:
        """Whether a GEMM that sums this many terms may leave them all to the tensor cores."""
        return getattr(self, gemm) and depth <= _LONGEST_FAST_SUM[gemm]


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A recipe is named after its class. One without casts quantizes nothing."""

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def casts(self) -> Casts | None:
        return None

    @property
    def fast_accumulation(self) -> FastAccumulation:
        return FastAccumulation(False, False, False)

    @property
    def stateful(self) -> bool:
        return any(cast.history for cast in self.casts or ())

    def _require(self, field: str, valid: bool, expected: str) -> None:
        if not valid:
            raise UsageError(f"{self.name}.{field} is {getattr(self, field)!r}. Give {expected}.")

    def _require_bool(self, *fields: str) -> None:
        for field in fields:
            self._require(field, isinstance(getattr(self, field), bool), "true or false")

    def _require_int(self, field: str, low: int, high: int) -> None:
        value = getattr(self, field)
        valid = type(value) is int and low <= value <= high
        self._require(field, valid, f"a whole number from {low} to {high}")


# Every recipe by its name, users' too.
RECIPES: dict[str, type[Recipe]] = {}
_R = typing.TypeVar("_R", bound=type[Recipe])


def register_recipe(recipe: _R) -> _R:
    """Makes a recipe of your own known by its class name. It is also a decorator.

    `recipe` is a frozen dataclass that extends one of `te.recipe`. If it is registered before Hydra
    composes the config, its fields get a config section too.
    """
    if not (isinstance(recipe, type) and issubclass(recipe, Recipe)):
        raise UsageError(
            f"{recipe!r} is not a recipe class. Subclass one, such as te.recipe.DelayedScaling."
        )
    for name, other in RECIPES.items():
        if name.casefold() == recipe.__name__.casefold() and other.__module__ != recipe.__module__:
            raise UsageError(f"The recipe name {name!r} is taken. Rename the class.")
    RECIPES[recipe.__name__] = recipe
    return recipe


@dataclasses.dataclass(frozen=True)
class MMParams:
    """How NVIDIA's recipes say that one GEMM accumulates."""

    use_split_accumulator: bool = True


# NVIDIA's other arguments, each with the one value that describes what we do.
_FIXED: dict[str, object] = {
    **dict.fromkeys(
        ("fp8_dpa", "fp8_mha", "enable_2d_quantization", "row_scaled_activation"), False
    ),
    **dict.fromkeys(("scaling_factor_compute_algo", "backward_override"), None),
    "reduce_amax": True,
    "interval": 1,
    "margin": 0,
}
_GEMMS = ("fp8_gemm_fprop", "fp8_gemm_dgrad", "fp8_gemm_wgrad")


def _as_nvidias(*positional: str) -> Callable[[_R], _R]:
    """Lets a recipe take the arguments of NVIDIA's, of which these may go by their places."""

    def decorate(recipe: _R) -> _R:
        own, init = {field.name for field in dataclasses.fields(recipe)}, recipe.__init__

        @functools.wraps(init)
        def lenient(self: Recipe, *args: object, **kwargs: typing.Any) -> None:
            kwargs = dict(**dict(zip(positional, args, strict=False)), **kwargs)
            for name in (kwargs.keys() & _FIXED.keys()) - own:
                if (value := kwargs.pop(name)) != _FIXED[name]:
                    repair = f"Leave it at {_FIXED[name]}."
                    raise UsageError(f"{self.name} does not support {name}={value!r}. {repair}")
            if "accumulation" in own and kwargs.keys() & set(_GEMMS):
                given = (kwargs.pop(name, MMParams(name != _GEMMS[0])) for name in _GEMMS)
                modes = ["split" if each.use_split_accumulator else "fast" for each in given]
                kwargs = dict(accumulation=modes, **kwargs)
            init(self, *args[len(positional) :], **kwargs)

        recipe.__init__ = lenient  # type: ignore[assignment, method-assign]
        return recipe

    return decorate


@register_recipe
class none(Recipe):  # noqa: N801
    """The stock computation, bit for bit."""


class _Rule(typing.TypedDict, total=False):
    power_of_two: bool
    sampled: bool
    history: History
    blocks: Blocks


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Float8(Recipe):
    fp8_format: Format | str = Format.HYBRID

    def __post_init__(self) -> None:
        if not isinstance(self.fp8_format, Format):
            name = str(self.fp8_format).upper()
            self._require("fp8_format", name != "E5M2", "HYBRID: no GEMM takes E5M2 by E5M2")
            check_choice(f"{self.name}.fp8_format", name, Format.__members__)
            object.__setattr__(self, "fp8_format", Format[name])

    def _casts(self, **rule: typing.Unpack[_Rule]) -> Casts:
        forward = Cast(E4M3, **rule)
        backward = Cast(E5M2, **rule) if self.fp8_format is Format.HYBRID else forward
        return Casts(forward, forward, backward)


@register_recipe
@dataclasses.dataclass(frozen=True, kw_only=True)
class auto(_Float8):  # noqa: N801
    """For each layer, the fastest choice that is safe here and needs no state.

    It quantizes as `Float8CurrentScaling` does with `per_token` and fast accumulation.

    Args:
        fp8_format: A `Format`, or its name.
    """

    # E5M2 gradients come out 1.5% smaller in a deep model.
    fp8_format: Format | str = Format.E4M3


@register_recipe
class BF16(Recipe):
    """No quantization, but flash attention and the fused loss. Dtypes stay the model's."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Accumulating(_Float8):
    """`accumulation` is "fast", "split", or one of them each for fprop, dgrad and wgrad."""

    # OmegaConf must be able to hold a recipe, and takes no union of a string and a sequence.
    accumulation: typing.Any = ("fast", "split", "split")

    def __post_init__(self) -> None:
        super().__post_init__()
        given = self.accumulation
        modes = tuple(given) if isinstance(given, list | tuple) else (given,) * 3
        self._require(
            "accumulation",
            len(modes) == 3 and all(mode in ("fast", "split") for mode in modes),
            "fast, split, or three of those for fprop, dgrad and wgrad",
        )
        object.__setattr__(self, "accumulation", modes)

    @property
    def fast_accumulation(self) -> FastAccumulation:
        return FastAccumulation(*(mode == "fast" for mode in self.accumulation))


@register_recipe
@_as_nvidias("use_power_2_scales", "fp8_format")
@dataclasses.dataclass(frozen=True, kw_only=True)
class Float8CurrentScaling(_Accumulating):
    """One scale for each tensor, from its own amax.

    Args:
        fp8_format: A `Format`, or its name.
        accumulation: "fast" or "split" for each of the forward, input-gradient and weight-gradient
            GEMMs, or one word for all three. "fast" keeps a whole sum in the tensor cores' reduced
            precision, unless it is long. "split" moves it to float32 at intervals. The reference
            back end always sums in float32.
        use_power_2_scales: Rounds each scale down to a power of two.
        per_token: The arithmetic of `auto`. Each token of an input gets a scale of its own, and no
            tensor is read only to measure it. Its scales are powers of two.
    """

    use_power_2_scales: bool = False
    per_token: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_bool("use_power_2_scales", "per_token")

    @property
    def casts(self) -> Casts:
        if not self.per_token:
            return self._casts(power_of_two=self.use_power_2_scales)
        casts = self._casts(power_of_two=True, sampled=True)
        return casts._replace(input=dataclasses.replace(casts.input, per_token=True))


@register_recipe
@_as_nvidias("margin", "fp8_format", "amax_history_len", "amax_compute_algo")
@dataclasses.dataclass(frozen=True, kw_only=True)
class DelayedScaling(_Accumulating):
    """One scale for each tensor, from the amaxes of earlier steps. Needs `te.with_scales`.

    Args:
        fp8_format: A `Format`, or its name.
        accumulation: As in `Float8CurrentScaling`.
        margin: Divides each scale by 2 to this power, which leaves room for the tensor to grow.
        amax_history_len: The steps that are remembered, this one included.
        amax_compute_algo: "max" of the history, or "most_recent".
        checked: Casts a tensor again with its own scale, if the stored one would clip it or rob it
            of its small values. False gives NVIDIA's arithmetic.
    """

    margin: int = 0
    amax_history_len: int = 1024
    amax_compute_algo: str = "max"
    checked: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if type(self.margin) is not bool and self.margin in range(33):
            object.__setattr__(self, "margin", int(self.margin))
        self._require_bool("checked")
        self._require_int("margin", 0, 32)
        self._require_int("amax_history_len", 1, 65536)
        check_choice(
            f"{self.name}.amax_compute_algo", self.amax_compute_algo, ["max", "most_recent"]
        )

    @property
    def casts(self) -> Casts:
        most_recent = self.amax_compute_algo == "most_recent"
        history = History(self.amax_history_len, self.margin, most_recent, self.checked)
        return self._casts(history=history)


@register_recipe
@dataclasses.dataclass(frozen=True, kw_only=True)
class Float8RowwiseScaling(_Accumulating):
    """A power-of-two scale for each whole vector along each GEMM's contraction.

    Args:
        fp8_format: A `Format`, or its name.
        accumulation: As in `Float8CurrentScaling`.
    """

    fp8_format: Format | str = Format.E4M3

    @property
    def casts(self) -> Casts:
        return self._casts(power_of_two=True, blocks=Blocks(WHOLE))


@register_recipe
@_as_nvidias("use_f32_scales", "fp8_format")
@dataclasses.dataclass(frozen=True, kw_only=True)
class Float8BlockScaling(_Float8):
    """A scale for each 1 x 128 block or 128 x 128 tile of each operand. Its sums are split.

    Args:
        fp8_format: A `Format`, or its name.
        use_f32_scales: Does not round scales down to powers of two. Without Hopper's tensor cores
            a dense projection then runs in plain JAX.
        x_block_scaling_dim: For inputs, 1 for blocks or 2 for tiles. At most one of the three is 2.
        w_block_scaling_dim: The same for weights.
        grad_block_scaling_dim: The same for gradients.
    """

    fp8_format: Format | str = Format.E4M3
    use_f32_scales: bool = False
    x_block_scaling_dim: int = 1
    w_block_scaling_dim: int = 2
    grad_block_scaling_dim: int = 1

    _DIMS = ("x_block_scaling_dim", "w_block_scaling_dim", "grad_block_scaling_dim")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_bool("use_f32_scales")
        for field in self._DIMS:
            self._require_int(field, 1, 2)
        if len(tiled := [field for field in self._DIMS if getattr(self, field) == 2]) > 1:
            raise UsageError(
                f"{self.name} has {' and '.join(tiled)} at 2, and no GEMM takes tiles by tiles. "
                "Set all but one of them to 1."
            )

    @property
    def casts(self) -> Casts:
        plain = self._casts(power_of_two=not self.use_f32_scales)
        blocks = (Blocks(128, square=getattr(self, field) == 2) for field in self._DIMS)
        return Casts(
            *(dataclasses.replace(c, blocks=b) for c, b in zip(plain, blocks, strict=True))
        )


@register_recipe
@_as_nvidias("margin", "fp8_format")
@dataclasses.dataclass(frozen=True, kw_only=True)
class MXFP8BlockScaling(_Float8):
    """An E8M0 scale for each 32 elements. Its sums are split.

    Args:
        fp8_format: A `Format`, or its name.
    """

    fp8_format: Format | str = Format.E4M3

    @property
    def casts(self) -> Casts:
        return self._casts(blocks=Blocks(32, scale_dtype=E8M0))


@register_recipe
@_as_nvidias("disable_rht", "disable_stochastic_rounding", "disable_2d_quantization")
@dataclasses.dataclass(frozen=True, kw_only=True)
class NVFP4BlockScaling(Recipe):
    """E2M1 elements, with an E4M3 scale for each 16 and a float32 one for the tensor.

    Args:
        disable_rht: Leaves out the Hadamard transform.
        disable_stochastic_rounding: Rounds gradients to nearest even.
        disable_2d_quantization: Gives weights 1 x 16 blocks in place of 16 x 16 tiles.
        seed: That of stochastic rounding.
    """

    disable_rht: bool = False
    disable_stochastic_rounding: bool = False
    disable_2d_quantization: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        self._require_bool("disable_rht", "disable_stochastic_rounding", "disable_2d_quantization")
        self._require_int("seed", 0, 2**32 - 1)

    @property
    def casts(self) -> Casts:
        x = Cast(E2M1, blocks=Blocks(16, scale_dtype=E4M3), hadamard=not self.disable_rht)
        return Casts(
            x,
            Cast(E2M1, blocks=Blocks(16, not self.disable_2d_quantization, E4M3)),
            dataclasses.replace(x, seed=None if self.disable_stochastic_rounding else self.seed),
        )


def from_name(name: str) -> Recipe:
    """The recipe of that name, in any letter case, with its default fields."""
    registry.load_plugins()
    for known, recipe in RECIPES.items():
        if isinstance(name, str) and known.casefold() == name.strip().casefold():
            return recipe()
    raise UsageError(f"There is no recipe {name!r}. {suggestion(name, RECIPES)}")


def as_recipe(recipe: Recipe | str) -> Recipe:
    if isinstance(recipe, type):
        raise UsageError(f"{recipe.__name__} is a class. Pass an instance: {recipe.__name__}().")
    return recipe if isinstance(recipe, Recipe) else from_name(recipe)
