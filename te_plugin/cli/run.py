"""`te-plugin run`: a training program, unedited, under `te.install`."""

import argparse
import importlib.util
import os
import runpy
import sys
from collections.abc import Callable, Sequence
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from te_plugin import config
from te_plugin.cli import config_files, defaults_list
from te_plugin.errors import UsageError
from te_plugin.frontends.launcher.install import Installation
from te_plugin.runtime.preview import gpu_named

_USAGE = "te-plugin run [--config FILE] [--preview GPU] [--stock REGEX] [te.KEY=VALUE ...] (SCRIPT | -m MODULE) [ARGS ...]"  # noqa: E501
_VALUED = ("--config", "--preview", "--stock")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> None:  # type: ignore[override]
        raise UsageError(f"{message}. The usage is: {_USAGE}")


def _split(arguments: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    """Our words, and the program's command line. That is its own, whatever it looks like."""
    for i, word in enumerate(arguments):
        is_value = i > 0 and arguments[i - 1] in _VALUED
        is_ours = word.startswith("-") or ("=" in word and not os.path.exists(word))
        if word == "--":
            return arguments[:i], arguments[i + 1 :]
        if not is_value and (word == "-m" or not is_ours):
            return arguments[:i], arguments[i:]
    return arguments, []


def _with_defaults_list(own: DictConfig, path: str) -> DictConfig:
    keys: Any = OmegaConf.to_container(own)
    section = keys.get("te", keys)
    recipe = section.get("recipe") if isinstance(section, dict) else None
    try:
        whole = defaults_list.composed(own, os.path.dirname(os.path.abspath(path)))
    except defaults_list.UncomposedError as error:
        cause = f"Cannot follow the defaults list of {path}: {str(error).rstrip('.')}."
        if "te" not in keys or recipe is None:
            raise UsageError(f"{cause} Mend the list, or remove it.") from None
        print(f"warning: {cause} Only the file's own te section is used.", file=sys.stderr)
        return own
    found: Any = OmegaConf.to_container(whole)
    section = found.get("te", found)
    is_replaced = isinstance(section, dict) and section.get("recipe") == "auto"
    if is_replaced and recipe not in (None, "auto", "???") and ("te" in keys) == ("te" in found):
        raise UsageError(
            f"The defaults list of {path} replaces the file's own recipe by auto. "
            "Put `_self_` last in that list."
        )
    return whole


def _from_file(path: str) -> DictConfig:
    """The file has the keys in a `te` section, or by themselves."""
    if not path:
        raise UsageError("--config is empty. Name a YAML file, or leave the flag out.")
    loaded = config_files.load(config_files.read_text(path), path)
    if not isinstance(loaded, DictConfig):
        raise UsageError(f"{path} holds a list. Write the keys as `recipe: DelayedScaling`.")
    if "defaults" in loaded:
        loaded = _with_defaults_list(loaded, path)
    keys: Any = OmegaConf.to_container(loaded)
    whole = loaded if "te" in keys else OmegaConf.create({"te": keys})
    # One level is resolved, so that the command line's keys join those of `te: ${elsewhere}`.
    section = whole.te
    section = OmegaConf.to_container(section) if OmegaConf.is_config(section) else section
    whole.te = config.stated(config_files.as_section(section, path))
    if not whole.te:
        raise UsageError(
            f"{path} has no te settings, so it selects nothing. {config.HOW_TO_SELECT}"
        )
    return whole


def _override(word: str) -> DictConfig:
    key, _, value = word.lstrip("+").partition("=")
    if not key.startswith("te."):
        raise UsageError(
            f"{word!r} is no te key. Ours start with `te.`, and the program's go after its name."
        )
    if not value.startswith(("[", "{")):
        return OmegaConf.from_dotlist([f"{key}={value}"])
    # Lists and mappings are spelled as for the other commands.
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    keys = OmegaConf.create()
    try:
        OmegaConf.update(keys, key, OverridesParser.create().parse_override(word).value())
    except HydraException as error:
        raise UsageError(f"Cannot read {word!r}: {str(error).splitlines()[0]}.") from None
    return keys


def _can_run(module: str) -> bool:
    """This imports the packages that hold it, as running it would."""
    try:
        spec = importlib.util.find_spec(module) if module[:1].isidentifier() else None
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        return False
    is_package = spec is not None and spec.submodule_search_locations is not None
    return _can_run(f"{module}.__main__") if is_package else spec is not None


def _program(words: Sequence[str]) -> Callable[[], object]:
    """Sets `sys.argv` and `sys.path` as Python would, and returns what runs the program."""
    if not words or list(words) == ["-m"]:
        raise UsageError(f"Name the program to run. The usage is: {_USAGE}")
    is_module = words[0] == "-m"
    sys.argv = list(words[is_module:])
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(words[0]))
    if is_module:
        if not _can_run(words[1]):
            raise UsageError(f"There is no module {words[1]!r} to run. Check its name.")
        return lambda: runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    if not os.access(words[0], os.R_OK) or (
        os.path.isdir(words[0]) and not os.path.isfile(f"{words[0]}/__main__.py")
    ):
        raise UsageError(f"Cannot read the script {words[0]!r}. The usage is: {_USAGE}")
    return lambda: runpy.run_path(words[0], run_name="__main__")


def prepare(arguments: Sequence[str]) -> Callable[[], object]:
    """Checks the arguments and installs the config. It returns what runs the program."""
    parser = _Parser(usage=_USAGE, allow_abbrev=False)
    parser.add_argument("--config", metavar="FILE", help="a YAML file with the te keys")
    parser.add_argument("--preview", metavar="GPU", help="choose as on that GPU, in plain JAX")
    parser.add_argument("--stock", metavar="REGEX", help="jitted functions to leave as written")
    parser.add_argument("keys", nargs="*", metavar="te.KEY=VALUE", help="these beat the file's")
    ours, theirs = _split(arguments)
    given = parser.parse_intermixed_args(ours)
    try:
        base = {"te": {"recipe": "auto"}} if given.config is None else _from_file(given.config)
        merged: Any = OmegaConf.merge(base, *map(_override, given.keys))
        settings = config.parse(config_files.te_section(merged, given.config or "the config"))
    except (OmegaConfBaseException, yaml.YAMLError) as error:
        raise UsageError(f"Cannot read the config: {' '.join(str(error).split())}") from None
    gpu = None if given.preview is None else gpu_named(given.preview)
    options = {} if given.stock is None else {"stock": given.stock}
    installation = Installation(settings, gpu, **options)
    try:
        return _program(theirs)
    except UsageError:
        installation.remove()
        raise
