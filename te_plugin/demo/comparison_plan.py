"""The runs of a comparison: each contender, with each seed."""

import re
from collections.abc import Iterator

from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

import te_plugin as te
from te_plugin import config
from te_plugin.errors import UsageError

_MOST_SEEDS = 1000
_EXAMPLE = "{label: fast, recipe: DelayedScaling, DelayedScaling: {accumulation: fast}}"


def run_name(label: str, repeat: int) -> str:
    """A run's folder, and its key in compare.json. `repeat` counts a contender's seeds from 0."""
    return f"{label}-seed{repeat + 1}" if repeat else label


def split_name(name: str) -> tuple[str, int]:
    """The arguments that `run_name` was given."""
    found = re.fullmatch("(.+)-seed([2-9]|[1-9][0-9]+)", name)
    return (found[1], int(found[2]) - 1) if found else (name, 0)


def _with_te(cfg: DictConfig, keys: object) -> DictConfig:
    merged = OmegaConf.merge(cfg, {"te": keys})
    assert isinstance(merged, DictConfig)
    config.parse(merged.te)
    return merged


def _contender(cfg: DictConfig, entry: object) -> tuple[str, DictConfig]:
    if not isinstance(entry, DictConfig):
        name = te.recipe.from_name(entry).name  # type: ignore[arg-type]
        return name, _with_te(cfg, {"recipe": name})
    keys = dict(entry.items())
    label = keys.pop("label", None)
    if not (isinstance(label, str) and re.fullmatch(r"[^\W_]\w{0,63}", label)):
        raise UsageError(
            f"An entry of compare.recipes has the label {label!r}. It names a folder, so give a "
            f"word of up to 64 letters, digits and underscores, as in {_EXAMPLE}."
        )
    try:
        return label, _with_te(cfg, keys)
    except (UsageError, OmegaConfBaseException) as error:
        raise UsageError(f"In the entry {label} of compare.recipes: {error}") from None


def _contenders(cfg: DictConfig) -> Iterator[tuple[str, DictConfig]]:
    """The baseline comes first, and takes no rules."""
    baseline = te.recipe.from_name(cfg.compare.baseline).name
    yield baseline, _with_te(cfg, {"recipe": baseline, "rules": []})
    given = cfg.compare.recipes
    # Some file systems ignore case. The value says whether a recipe was given by its name alone.
    plain = {baseline.casefold(): True}
    for entry in given if isinstance(given, ListConfig) else [given]:
        label, merged = _contender(cfg, entry)
        by_name = not isinstance(entry, DictConfig)
        if label.casefold() not in plain:
            plain[label.casefold()] = by_name
            yield label, merged
        elif not (by_name and plain[label.casefold()]):
            raise UsageError(f"Two runs of compare would be called {label}. Give another label.")


class ComparisonPlan:
    """`contenders` has each label's config, and `names` the runs in the order to train them."""

    def __init__(self, cfg: DictConfig) -> None:
        seeds = cfg.compare.seeds
        if not (type(seeds) is int and 1 <= seeds <= _MOST_SEEDS):
            raise UsageError(
                f"compare.seeds is {seeds!r}. Give how many seeds to train with, from 1 to "
                f"{_MOST_SEEDS:,}. They count up from train.seed."
            )
        self._first_seed, self.contenders = cfg.train.seed, dict(_contenders(cfg))
        self.baseline = next(iter(self.contenders))
        # Seed by seed, so that a comparison that is stopped early has whole pairs.
        self.names = [run_name(label, i) for i in range(seeds) for label in self.contenders]
        if seeds == 1:
            # With no interval to go by, one more run of the baseline shows the noise.
            self.names.insert(1, run_name(self.baseline, 1))

    def seed(self, name: str) -> int:
        return (self._first_seed + split_name(name)[1]) % 2**32

    def config(self, name: str) -> DictConfig:
        seeded = self.contenders[split_name(name)[0]].copy()
        seeded.train.seed = self.seed(name)
        return seeded
