"""Reads users' YAML files, and finds the `te` section of a config. Every command does so here."""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf

from te_plugin import config
from te_plugin.errors import UsageError

_LATER_MODEL_KEYS = {"experts": 0, "experts_per_token": 2, "kv_heads": None, "vocabulary": 256}


def read_text(path: str) -> str:
    try:
        content = Path(path).read_bytes()
        # YAML 1.2 takes its rule for the forms of Unicode from JSON.
        return content.decode(json.detect_encoding(content))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].rsplit(b"\n", 1)[-1].decode(errors="replace")
        raise UsageError(f"{path} is not UTF-8, after {line!r}. Save it as UTF-8.") from None


def load(text: str, path: str, is_root: bool = True) -> DictConfig | ListConfig:
    """`is_root` says that the file's keys are the config's top ones, so that `te` is ours."""
    stream = io.StringIO(text)
    stream.name = path  # for YAML's errors
    try:
        loaded = OmegaConf.load(stream)
    except OSError:  # as OmegaConf reports a lone number or truth value
        raise UsageError(f"{path} holds a value and no keys. {config.HOW_TO_SELECT}") from None
    keys = OmegaConf.to_container(loaded)
    if is_root and isinstance(keys, dict) and "te" in keys:
        # Here, since a later file or the command line would replace what is no mapping.
        is_computed = isinstance(keys["te"], str) and "${" in keys["te"]
        if not is_computed:
            loaded["te"] = as_section(keys["te"], path)  # type: ignore[index]
    return loaded


def as_section(value: object, where: str) -> dict[Any, Any]:
    """What stands after `te:`, as a mapping. A recipe's name may stand there alone."""
    if value is None:
        raise UsageError(
            f"In {where}, the te section is empty. Indent its keys under `te:`. "
            f"{config.HOW_TO_SELECT}"
        )
    if not isinstance(value, dict | str) or value == "???":
        raise UsageError(
            f"In {where}, te is {value!r}, and must have keys under it. {config.HOW_TO_SELECT}"
        )
    return value if isinstance(value, dict) else {"recipe": value}


def _resolved(cfg: DictConfig, key: str) -> Any:
    value = cfg[key]
    is_container = OmegaConf.is_config(value)
    return (
        OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
        if is_container
        else value
    )


def _lost_its_indent(key: str, value: object, section: dict[str, Any]) -> bool:
    """An app may have a `recipe`, `backend` or `rules` of its own, but not with our values."""
    if key == "name" or value == section[key]:
        return False
    if key == "recipe" and section[key] == "auto" and isinstance(value, str) and "${" in value:
        return True
    try:
        config.parse({key: value})
    except UsageError:
        return key == "recipe" and config.means_off(value)
    return bool(value)


def _check_indents(cfg: DictConfig, section: dict[str, Any], where: str) -> None:
    """Refuses a key of the te section that stands beside it, unless the config refers to it."""
    text = OmegaConf.to_yaml(cfg)
    for key, value in OmegaConf.to_container(cfg).items():  # type: ignore[union-attr]
        if not isinstance(key, str) or any(f"${{{key}{end}" in text for end in "}."):
            continue
        if key.startswith("te.") or (key in section and _lost_its_indent(key, value, section)):
            raise UsageError(
                f"In {where}, {key} stands beside the te section, where nothing reads it. "
                f"Write it as `{key.removeprefix('te.')}:`, indented under `te:`."
            )


def te_section(cfg: DictConfig, where: str) -> dict[str, Any]:
    """Every te key, resolved and converted by the schema. Other sections need not resolve."""
    section = config.completed(as_section(_resolved(cfg, "te"), where))
    _check_indents(cfg, section, where)
    return section


def _misplaced(section: object, path: str, known: dict[Any, Any]) -> Iterator[str]:
    """The paths under `path` at which a section or a key of the top level stands."""
    for key, value in section.items() if isinstance(section, dict) else ():
        if key in known and isinstance(value, dict) == isinstance(known[key], dict):
            yield f"{path}.{key}"
        yield from _misplaced(value, f"{path}.{key}", known)


def _check_sections(cfg: DictConfig, given: dict[Any, Any], known: dict[Any, Any]) -> None:
    """A section of the user's own is fine if the config refers to it."""
    text = OmegaConf.to_yaml(cfg)
    for name, section in given.items():
        if (name in known or f"${{{name}." not in text) and (
            path := next(_misplaced(section, name, known), None)
        ):
            raise UsageError(
                f"The config has {path}, which nothing reads. If its file has the line "
                "`# @package _global_`, make that the first line, above any `---` or comment. "
                "Otherwise add that line."
            )


def with_defaults(cfg: DictConfig, name: str) -> DictConfig:
    """A config that was written for an earlier release lacks the keys that came later."""
    demo = config.conf_folder() / "demo"
    files = (OmegaConf.load(demo / f"{file}.yaml") for file in ("config", name))
    merged = OmegaConf.merge({"model": _LATER_MODEL_KEYS}, *files)
    assert isinstance(merged, DictConfig)
    del merged["defaults"], merged["hydra"]
    given = OmegaConf.to_container(cfg, resolve=True)
    assert isinstance(given, dict)
    if "te" not in given:
        raise UsageError(
            "The config's te section is empty. Put `te: default` in its defaults list."
        )
    given["te"] = te_section(cfg, "the config")
    _check_sections(cfg, given, {**OmegaConf.to_container(merged), "te": {}})  # type: ignore[dict-item]
    # YAML reads a section whose keys are all commented out as null.
    given = {key: value for key, value in given.items() if value is not None or key not in merged}
    return OmegaConf.merge(merged, given)  # type: ignore[return-value]
