"""Hands the commands that take a config to Hydra."""

import argparse
import contextlib
import importlib
import os
import sys
from collections.abc import Iterator, Sequence

import hydra
from omegaconf import DictConfig, OmegaConf

from te_plugin.cli import config_files, hydra_files
from te_plugin.cli.messages import plain_messages
from te_plugin.config import conf_folder
from te_plugin.errors import UsageError, suggestion

# Hydra would write its records before a command has had the chance to refuse the folder.
_NO_RECORDS = ["hydra/job_logging=disabled", "hydra.output_subdir=null"]
_NO_FOLDER = ["hydra.run.dir=."]
_LEFT_TO_HYDRA = ("-", "+", "~", "hydra", "te.rules.", "compare.recipes.")


def _keys(tree: object, prefix: str = "") -> Iterator[str]:
    for key, value in tree.items() if isinstance(tree, dict) else ():
        yield f"{prefix}{key}"
        yield from _keys(value, f"{prefix}{key}.")


def _check_keys(arguments: Sequence[str], config_name: str) -> None:
    """Hydra refuses an unknown key too, but suggests adding it, where it is more likely a typo."""
    with hydra.initialize_config_dir(str(conf_folder() / "demo"), **hydra_files.VERSION):
        known = list(_keys(OmegaConf.to_container(hydra.compose(config_name))))
    for key, assigns, value in (argument.partition("=") for argument in arguments):
        # Hydra takes `te=` for the name of a file, and these for no name at all.
        if key == "te" and value.casefold() in ("null", "false", "true", "0", "1"):
            raise UsageError(
                f"te={value} names no recipe. Write te.recipe=none, or another's name."
            )
        if assigns and not key.startswith(_LEFT_TO_HYDRA) and key not in known:
            raise UsageError(f"There is no config key {key!r}. {suggestion(key, known)}")


@contextlib.contextmanager
def _raising_errors() -> Iterator[None]:
    """Left to itself, Hydra answers a bad file or folder with a traceback."""
    if os.environ.get("HYDRA_FULL_ERROR") == "1":
        yield
        return
    os.environ["HYDRA_FULL_ERROR"] = "1"
    try:
        yield
    except OSError as error:
        if error.filename is None:
            raise
        raise UsageError(f"Cannot use {error.filename}: {error.strerror}. Check out_dir.") from None
    finally:
        del os.environ["HYDRA_FULL_ERROR"]


def _without_preview(command: str, arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Hydra's arguments, and those of the command itself."""
    parser = argparse.ArgumentParser(f"te-plugin {command}", add_help=False, allow_abbrev=False)
    parser.add_argument("--preview", metavar="GPU")
    own, rest = parser.parse_known_args(arguments)
    if own.preview is not None and command != "explain":
        raise UsageError("Only explain takes --preview. In Python, use te.preview.")
    return rest, {} if own.preview is None else {"preview": own.preview}


def run_command(command: str, arguments: Sequence[str]) -> None:
    arguments, options = _without_preview(command, arguments)
    config_name = "compare" if command == "compare" else "config"

    @hydra.main(str(conf_folder() / "demo"), config_name, **hydra_files.VERSION)
    def task(cfg: DictConfig) -> None:
        with plain_messages():
            run = getattr(importlib.import_module("te_plugin.cli.commands"), command)
            run(config_files.with_defaults(cfg, config_name), **options)

    _check_keys(arguments, config_name)
    # Hydra takes its overrides in one run, after any flags.
    first = next(
        (i for i, word in enumerate(arguments) if "=" in word and word[0] != "-"), len(arguments)
    )
    ours = _NO_RECORDS + ([] if command in ("train", "compare") else _NO_FOLDER)
    sys.argv = [f"te-plugin {command}", *arguments[:first], *ours, *arguments[first:]]
    with hydra_files.our_reader(), _raising_errors():
        task()
