"""Recipes, as frozen data: how each operand of a projection's three GEMMs is cast."""

import dataclasses
import enum
import typing
from collections.abc import Sequence

from te_plugin import registry
from te_plugin.errors import UsageError, check_choice, suggestion

__all__ = ["BF16", "DelayedScaling", "Float8CurrentScaling", "Format", "from_name"]


class Format(enum.Enum):
    """HYBRID casts inputs and weights to E4M3 and gradients to E5M2; E4M3 casts all three."""

    E4M3 = "E4M3"
    HYBRID = "HYBRID"


@dataclasses.dataclass(frozen=True)
class History:
    """A scale that is taken from the amaxes of earlier steps."""

    length: int
    margin: int
    most_recent: bool


@dataclasses.dataclass(frozen=True)
class Cast:
    """The format and the scale rule of one operand."""

    dtype: str
    power_of_two: bool = False
    history: History | None = None


class Casts(typing.NamedTuple):
    input: Cast
    kernel: Cast
    grad: Cast


class FastAccumulation(typing.NamedTuple):
    fprop: bool
    dgrad: bool
    wgrad: bool


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A recipe is named after its class. One without casts quantizes nothing."""

    requires: typing.ClassVar[registry.Requirements] = registry.Requirements()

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

    def _require_bool(self, field: str) -> None:
        self._require(field, isinstance(getattr(self, field), bool), "true or false")

    def _require_int(self, field: str, low: int, high: int) -> None:
        value = getattr(self, field)
        valid = type(value) is int and low <= value <= high
        self._require(field, valid, f"a whole number from {low} to {high}")


_R = typing.TypeVar("_R", bound=type[Recipe])


def register_recipe(recipe: _R) -> _R:
    """Makes a frozen dataclass that extends a recipe known by its class name. Also a decorator."""
    if not (isinstance(recipe, type) and issubclass(recipe, Recipe)):
        raise UsageError(
            f"{recipe!r} is not a recipe class. Subclass one, such as te.recipe.DelayedScaling."
        )
    for name, other in registry.recipes.items():
        if name.casefold() == recipe.__name__.casefold() and other.__module__ != recipe.__module__:
            raise UsageError(f"The recipe name {name!r} is taken. Rename the class.")
    registry.recipes[recipe.__name__] = recipe
    return recipe


@register_recipe
class none(Recipe):  # noqa: N801
    """The stock computation, bit for bit."""


@register_recipe
class auto(Recipe):  # noqa: N801
    """For each layer, the fastest choice that is safe here and needs no state."""


@register_recipe
class BF16(Recipe):
    """No quantization, but fused attention. Dtypes stay the model's."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class _PerTensor(Recipe):
    """`accumulation` is "fast", "split", or one of them each for fprop, dgrad and wgrad."""

    requires = registry.Requirements(compute_capability=(8, 9))

    fp8_format: Format | str = Format.HYBRID
    accumulation: str | Sequence[str] = ("fast", "split", "split")

    def __post_init__(self) -> None:
        if not isinstance(self.fp8_format, Format):
            name = str(self.fp8_format).upper()
            self._require("fp8_format", name != "E5M2", "HYBRID: no GEMM takes E5M2 by E5M2")
            check_choice(f"{self.name}.fp8_format", name, Format.__members__)
            object.__setattr__(self, "fp8_format", Format[name])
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

    def _casts(self, **rule: typing.Any) -> Casts:
        forward = Cast("float8_e4m3fn", **rule)
        backward = Cast("float8_e5m2", **rule) if self.fp8_format is Format.HYBRID else forward
        return Casts(forward, forward, backward)


@register_recipe
@dataclasses.dataclass(frozen=True, kw_only=True)
class Float8CurrentScaling(_PerTensor):
    """One scale for each tensor, from its own amax."""

    use_power_2_scales: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_bool("use_power_2_scales")

    @property
    def casts(self) -> Casts:
        return self._casts(power_of_two=self.use_power_2_scales)


@register_recipe
@dataclasses.dataclass(frozen=True, kw_only=True)
class DelayedScaling(_PerTensor):
    """One scale for each tensor, from the amaxes of earlier steps. Needs `te.with_scales`."""

    margin: int = 0
    amax_history_len: int = 1024
    amax_compute_algo: str = "max"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_int("margin", 0, 32)
        self._require_int("amax_history_len", 1, 65536)
        check_choice(
            f"{self.name}.amax_compute_algo", self.amax_compute_algo, ["max", "most_recent"]
        )

    @property
    def casts(self) -> Casts:
        most_recent = self.amax_compute_algo == "most_recent"
        return self._casts(history=History(self.amax_history_len, self.margin, most_recent))


def from_name(name: str) -> Recipe:
    """The recipe of that name, in any letter case, with its default fields."""
    registry.load_plugins()
    for known, recipe in registry.recipes.items():
        if isinstance(name, str) and known.casefold() == name.strip().casefold():
            return recipe()
    raise UsageError(f"There is no recipe {name!r}. {suggestion(name, registry.recipes)}")


def as_recipe(recipe: Recipe | str) -> Recipe:
    if isinstance(recipe, type):
        raise UsageError(f"{recipe.__name__} is a class. Pass an instance: {recipe.__name__}().")
    return recipe if isinstance(recipe, Recipe) else from_name(recipe)
