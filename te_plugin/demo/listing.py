"""Finds the files that data.path names."""

import collections
import os
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from te_plugin.errors import UsageError

_NOT_THE_LIBRARY = {"site-packages", "dist-packages", "test", "tests"}


def standard_library() -> list[Path]:
    root = Path(sysconfig.get_path("stdlib"))
    folders = [child for child in root.iterdir() if child.name not in _NOT_THE_LIBRARY]
    found = [*root.glob("*.py"), *(path for folder in folders for path in folder.glob("**/*.py"))]
    return sorted(p for p in found if _NOT_THE_LIBRARY.isdisjoint(p.relative_to(root).parts))


def named(paths: str | Sequence[str]) -> list[Path]:
    names = list(paths) if isinstance(paths, Sequence) and not isinstance(paths, str) else [paths]
    if "" in names:
        raise UsageError("data.path is empty. Name a text file or a folder, or leave it out.")
    return [Path(str(name)).expanduser() for name in names]


def files(root: Path, raw: bool) -> list[Path]:
    """The file, or the visible files below the folder in order, each once however it is linked.

    Links that lead nowhere and folders that may not be read are among them, for the caller to
    report. `raw` enters no linked folder, and drops no repeat.
    """
    if not root.exists():
        raise UsageError(f"data.path {str(root)!r} does not exist. Name a text file or a folder.")
    if not root.is_dir():
        return [root]
    # A link to a folder above is a cycle too, and would bring in all that lies beside the corpus.
    found, seen, waiting = [], set(map(str, root.resolve().parents)), collections.deque([root])
    while waiting:
        path = waiting.popleft()
        if (target := os.path.realpath(path)) in seen and not raw:
            continue
        seen.add(target)
        if not (os.path.isdir(path) and os.access(path, os.R_OK | os.X_OK)):
            # Pipes and devices might never end.
            if os.path.isfile(path) or os.path.isdir(path) or not os.path.exists(path):
                found.append(path)
            continue
        for child in sorted(child for child in path.iterdir() if child.name[0] != "."):
            # Links wait until the end, so that a file keeps the place of its own name.
            if not child.is_symlink():
                waiting.appendleft(child)
            elif not (raw and os.path.isdir(child)):
                waiting.append(child)
    return sorted(found)
