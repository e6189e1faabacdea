"""Has Hydra compose a file's `defaults` list for `te-plugin run`, in a process of its own.

The program may be a Hydra app. In its process, Hydra would keep the plugins, resolvers and version
that it met first, and a plugin might import JAX.
"""

import json
import os
import subprocess
import sys

from omegaconf import DictConfig, OmegaConf

from te_plugin.config import conf_folder
from te_plugin.errors import UsageError

_PRIMARY = "te_plugin_run_config"


class UncomposedError(UsageError):
    """Hydra alone cannot follow the list. It may name what only the program's code registers."""


def composed(cfg: DictConfig, folder: str) -> DictConfig:
    """`cfg` with what its defaults list names, from `folder` or from our own group."""
    done = subprocess.run(
        [sys.executable, "-P", "-m", __name__, folder],
        input=json.dumps(OmegaConf.to_yaml(cfg)),
        capture_output=True,
        text=True,
        errors="replace",
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
    )
    if done.returncode:
        last = done.stderr.strip().rpartition("\n")[2]
        raise UncomposedError(last or f"Hydra ended with status {done.returncode}.")
    # A plugin may have printed before it.
    kind, content = json.loads(done.stdout.splitlines()[-1])
    if kind != "config":
        raise (UncomposedError if kind == "uncomposed" else UsageError)(content)
    return OmegaConf.create(content)  # type: ignore[return-value]


def _compose(text: str, folder: str) -> tuple[str, str]:
    import hydra
    from hydra.core.config_store import ConfigStore

    from te_plugin.cli import hydra_files

    store = ConfigStore.instance()
    store.store(_PRIMARY, OmegaConf.create(text))
    # A file with the te keys by themselves names the files of our group as its neighbours.
    store.store("default", OmegaConf.load(conf_folder() / "te" / "default.yaml"))
    try:
        with hydra_files.our_reader(), hydra.initialize_config_dir(folder, **hydra_files.VERSION):
            # The caller applies the schema, once it has the command line's keys too.
            store.repo.pop("te", None)
            for group in (None, "te"):
                store.store("schema", {}, group)
            return "config", OmegaConf.to_yaml(hydra.compose(_PRIMARY))
    except ValueError as error:
        if type(error) is UsageError:
            return "refused", str(error)
        cause = str(error).partition("Config search path")[0].replace(_PRIMARY, "defaults")
        return "uncomposed", " ".join(cause.split())


if __name__ == "__main__":
    print("\n" + json.dumps(_compose(json.load(sys.stdin), sys.argv[1])))
