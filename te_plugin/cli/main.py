"""Parses the command line, and hands the config commands to Hydra."""

import argparse
import contextlib
import importlib
import os
import sys
import warnings
from collections.abc import Iterator, Sequence

import hydra
import yaml
from hydra.errors import CompactHydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from te_plugin.cli import config_files
from te_plugin.config import conf_folder
from te_plugin.errors import UsageError, check_choice, suggestion

_COMMANDS = {
    "train": "train the demo decoder on text",
    "compare": "train it under several recipes, and compare their losses, speed and memory",
    "explain": "show what te.swap does to each of its layers; with --preview GPU, as on that GPU",
    "bench": "time recipes on it, against BF16 with flash attention",
    "doctor": "show what this machine can run natively, and how to get the rest",
}
# Hydra would write its records before a command has had the chance to refuse the folder.
_NO_RECORDS = ["hydra/job_logging=disabled", "hydra.output_subdir=null"]
_NO_FOLDER = ["hydra.run.dir=."]


@contextlib.contextmanager
def _plain_messages() -> Iterator[None]:
    """Bad input and warnings are shown as one message each, with no traceback."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(
            f"warning: {message}", file=sys.stderr
        )
        try:
            yield
        except UsageError as error:
            print(f"error: {error}", file=sys.stderr)
            raise SystemExit(2) from None
        except KeyboardInterrupt:
            print("Interrupted.", file=sys.stderr)
            raise SystemExit(130) from None


def _keys(tree: object, prefix: str = "") -> Iterator[str]:
    for key, value in tree.items() if isinstance(tree, dict) else ():
        yield f"{prefix}{key}"
        yield from _keys(value, f"{prefix}{key}.")


def _check_keys(arguments: Sequence[str], config_name: str) -> None:
    """Hydra refuses an unknown key too, but suggests adding it, where it is more likely a typo."""
    with hydra.initialize_config_dir(str(conf_folder() / "demo"), version_base="1.3"):
        known = list(_keys(OmegaConf.to_container(hydra.compose(config_name))))
    for key, assigns, _ in (argument.partition("=") for argument in arguments):
        if (
            assigns
            and not key.startswith(("-", "+", "~", "hydra", "te.rules."))
            and key not in known
        ):
            raise UsageError(f"There is no config key {key!r}. {suggestion(key, known)}")


@contextlib.contextmanager
def _hydras_errors_as_ours() -> Iterator[None]:
    """Left to itself, Hydra answers a bad file or folder with a traceback."""
    if os.environ.get("HYDRA_FULL_ERROR") == "1":
        yield
        return
    os.environ["HYDRA_FULL_ERROR"] = "1"
    try:
        yield
    except (CompactHydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        causes = filter(None, (error, error.__cause__))
        raise UsageError("\n".join(str(cause).strip() for cause in causes)) from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].rsplit(b"\n", 1)[-1].decode(errors="replace")
        raise UsageError(f"A YAML file is not UTF-8, after {line!r}. Save it as UTF-8.") from None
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


def _run_with_hydra(command: str, arguments: Sequence[str]) -> None:
    arguments, options = _without_preview(command, arguments)
    config_name = "compare" if command == "compare" else "config"

    @hydra.main(str(conf_folder() / "demo"), config_name, version_base="1.3")
    def task(cfg: DictConfig) -> None:
        with _plain_messages():
            run = getattr(importlib.import_module("te_plugin.cli.commands"), command)
            run(config_files.with_defaults(cfg, config_name), **options)

    _check_keys(arguments, config_name)
    # Hydra takes its overrides in one run, after any flags.
    first = next(
        (i for i, word in enumerate(arguments) if "=" in word and word[0] != "-"), len(arguments)
    )
    ours = _NO_RECORDS + ([] if command in ("train", "compare") else _NO_FOLDER)
    with config_files.readable_folders(arguments) as words, _hydras_errors_as_ours():
        sys.argv = [f"te-plugin {command}", *words[:first], *ours, *words[first:]]
        task()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="te-plugin",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        description="\n".join(f"{name:9}{job}" for name, job in _COMMANDS.items()),
        epilog="example: te-plugin train model=small te.recipe=Float8CurrentScaling",
    )
    parser.add_argument("command", help=", ".join(_COMMANDS))
    parser.add_argument("overrides", nargs=argparse.REMAINDER, help="Hydra overrides and flags")
    args = parser.parse_args(argv)
    with _plain_messages():
        check_choice("command", args.command, _COMMANDS)
        if args.command != "doctor":
            return _run_with_hydra(args.command, args.overrides)
        if args.overrides:
            raise UsageError("doctor takes no arguments.")
        importlib.import_module("te_plugin.cli.doctor").doctor()


if __name__ == "__main__":
    main()
