"""Has Hydra read its files through `config_files`, and gives its errors as ours."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import hydra
import yaml
from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult
from omegaconf.errors import OmegaConfBaseException

from te_plugin.cli import config_files
from te_plugin.errors import UsageError

# Hydra 1.3 warns without it, and 1.4 with it.
VERSION: dict[str, Any] = {"version_base": "1.3"} if hydra.__version__.startswith("1.3") else {}


class CompositionError(UsageError):
    """Hydra could not put the files together."""


class FileConfigSource(file_config_source.FileConfigSource):
    """Hydra's own cannot read UTF-16, and after UTF-8's mark silently misses a `# @package` line.

    It has that one's name, as a launcher that scans for plugins again requires.
    """

    def is_config(self, config_path: str) -> bool:
        if config_path.endswith(".yml"):
            stem = config_path.removesuffix(".yml")
            raise CompositionError(
                f"Hydra reads only files whose names end in .yaml. Rename {config_path} to "
                f"{stem}.yaml, and give it as {stem}."
            )
        return super().is_config(config_path)

    def _list_add_result(self, files: list[str], file_path: str, *args: Any, **kwargs: Any) -> None:
        # A file that merely lies in the folder is no mistake.
        if not file_path.endswith(".yml"):
            super()._list_add_result(files, file_path, *args, **kwargs)

    def load_config(self, config_path: str) -> ConfigResult:
        path = os.path.join(self.path, self._normalize_file_name(config_path))
        text = config_files.read_text(path)
        try:
            header = self._get_header_dict(text)
        except ValueError as error:
            raise UsageError(f"Cannot read the `# @` line of {path}: {error}.") from None
        is_root = header["package"] == "_global_" or not (header["package"] or "/" in config_path)
        loaded = config_files.load(text, path, is_root)
        return ConfigResult(self.provider, self.full_path(), loaded, header)


@contextlib.contextmanager
def our_reader() -> Iterator[None]:
    Plugins.instance()  # registers Hydra's own
    sources = SourcesRegistry.instance().types
    own, sources["file"] = sources["file"], FileConfigSource
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        causes = filter(None, (error, error.__cause__))
        raise CompositionError("\n".join(str(cause).strip() for cause in causes).strip()) from None
    finally:
        sources["file"] = own
