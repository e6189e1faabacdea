"""The part of a config that decides a run's losses, in a form that can be stored and compared."""

from collections.abc import Iterator, Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf

import te_plugin as te

# Dotted keys, and values that JSON holds.
Settings = dict[str, Any]

MODEL_KEYS = tuple(
    f"model.{key}"
    for key in ("layers", "width", "mlp_width", "heads", "experts", "experts_per_token")
)
_OTHER_KEYS = (
    "model.context",
    "data.held_out",
    *(f"train.{key}" for key in ("steps", "batch_size", "learning_rate", "warmup_share", "seed")),
)
# Back ends share their numerics, so a run may move between machines.
_NOT_NUMERICS = ("backend", "fallback")


def _of_te(config: Any) -> Iterator[tuple[str, object]]:
    for key, value in config.items():
        if key == "recipe":
            yield "te.recipe", te.recipe.from_name(value).name
        elif key == "rules":
            rules = [
                [rule["match"], te.recipe.from_name(rule["recipe"]).name] for rule in value or ()
            ]
            yield "te.rules", rules
        elif isinstance(value, dict):
            for field, given in value.items():
                yield f"te.{key}.{field}", given.upper() if isinstance(given, str) else given
        elif key not in _NOT_NUMERICS:
            yield f"te.{key}", value


def of(cfg: DictConfig, text_sha256: str) -> Settings:
    """The text is known by its content, so its files may move."""
    plain = {key: OmegaConf.select(cfg, key) for key in (*MODEL_KEYS, *_OTHER_KEYS)}
    recipes = _of_te(OmegaConf.to_container(cfg.te, resolve=True))
    return {**plain, "data.sha256": text_sha256, **dict(recipes)}


def changes(old: Mapping[str, object], new: Mapping[str, object]) -> dict[str, str]:
    """A phrase for each key that differs. One that only one release knows is no change."""
    phrases = {
        key: f"{key} was {old[key]!r} and is now {new[key]!r}"
        for key in new
        if key in old and old[key] != new[key]
    }
    if "data.sha256" in phrases:
        phrases["data.sha256"] = "the text of data.path is different"
    return phrases
