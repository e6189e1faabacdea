"""Keeps GEMM algorithms on disk: a folder for each platform, and a file for each problem.

A file is replaced whole, so processes that share the folder need no lock.
"""

import contextlib
import hashlib
import json
import os
import re
import uuid
from pathlib import Path

from te_plugin.runtime import resolver

VARIABLE = "TE_PLUGIN_CACHE_DIR"


def _path(platform: str, problem: str) -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    root = os.path.expanduser(os.environ.get(VARIABLE) or os.path.join(caches, "te_plugin"))
    folder, name = (re.sub(r"\W+", "-", text) for text in (platform, problem))
    return Path(root, "gemms", folder, f"{name}.json")


def _entry(platform: str, problem: str, algorithm: str) -> dict[str, str]:
    """With one digit changed, a name would be that of an algorithm that was never checked."""
    checksum = hashlib.sha256(f"{platform}\n{problem}\n{algorithm}".encode()).hexdigest()
    return {"algorithm": algorithm, "sha256": checksum}


def _warn(problem: str) -> None:
    repair = f"Set {VARIABLE} to a folder that you can write, or GEMMs are timed in every run."
    resolver.warn_once(f"{problem} {repair}", VARIABLE)


def load(platform: str, problem: str) -> str | None:
    path = _path(platform, problem)
    try:
        entry = json.loads(path.read_bytes())
        if entry != _entry(platform, problem, entry["algorithm"]):
            raise ValueError("its checksum is wrong")
    except FileNotFoundError:
        return None
    except OSError as error:
        _warn(f"The cache of GEMM algorithms cannot be read: {error}.")
        return None
    except (ValueError, KeyError, TypeError):
        resolver.warn_once(f"{path} is damaged, so it is ignored and may be replaced.", VARIABLE)
        return None
    return entry["algorithm"]


def save(platform: str, problem: str, algorithm: str) -> None:
    path = _path(platform, problem)
    draft = path.with_name(f".{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps(_entry(platform, problem, algorithm)))
        draft.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        _warn(f"The cache of GEMM algorithms cannot be written: {error}.")
